"""A stock TRL 1.20 script, run in the vLLM environment. Only its GPU attention kernel is swapped for a CPU's."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.attention.bias import causal_lower_right
from transformers import AutoTokenizer
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer


def attention(q, k, v, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    pieces = []
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        heads_first = [x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d])]
        mask = causal_lower_right(b - a, d - c)
        pieces.append(torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=softmax_scale)[0])
    return torch.cat(pieces, dim=1).transpose(0, 1)


def boxed(completions, answer, **_):
    return [float(f"\\boxed{{{gold}}}" in c[-1]["content"]) for c, gold in zip(completions, answer, strict=True)]


def run_on_a_cpu():
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attention)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None


if __name__ == "__main__":
    model, problems, server, out = sys.argv[1:]
    run_on_a_cpu()
    tokenizer = AutoTokenizer.from_pretrained(model)
    fields = {"content": {"close": "<|im_end|>", "content": "text"}}
    anchor = "<|im_start|>assistant\n"
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": anchor, "fields": fields}
    args = AsyncGRPOConfig(
        output_dir=out,
        vllm_server_base_url=server,
        use_cpu=True,
        bf16=False,
        dtype="float32",
        max_steps=8,
        learning_rate=3e-3,
        max_completion_length=48,
        token_budget=512,
        max_concurrent_rollouts=16,
        report_to="none",
    )
    trainer = AsyncGRPOTrainer(
        model=model,
        args=args,
        reward_funcs=boxed,
        train_dataset=Dataset.from_json(problems),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=1, lora_alpha=2, target_modules="all-linear"),
    )
    trainer.train()
