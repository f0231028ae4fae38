"""TRL's own trainer around a random-weight model, with no server: for taking single steps on made-up rows."""

import inspect
import random
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids
from trl.experimental.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer, async_grpo_trainer

from lorakit.local import toy

QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
QWEN |= {"num_hidden_layers": 28, "vocab_size": 151_936}  # the shape of Qwen2.5-Math-1.5B

# Under torch 2.11 the kernel takes grouped heads unasked, and has no such option.
GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def varlen(module, query, key, value, mask, *, scaling, position_ids, cu_seq_lens_q=None, max_length_q=None, **_):
    """PyTorch's variable-length kernel, fed as transformers feeds FlashAttention. A CPU takes each sequence alone."""
    if cu_seq_lens_q is None:
        (cu_seq_lens_q, _), (max_length_q, _) = prepare_fa_kwargs_from_position_ids(position_ids)
    parts = [part.to(value.dtype) for part in (query, key, value)]
    if query.is_cuda:
        bounds = (cu_seq_lens_q, cu_seq_lens_q, int(max_length_q), int(max_length_q))
        flat = [part[0].transpose(0, 1) for part in parts]
        return varlen_attn(*flat, *bounds, scale=scaling, window_size=(-1, 0), **GROUPED_HEADS)[None], None
    attend = torch.nn.functional.scaled_dot_product_attention
    pieces = [
        attend(*(part[:, :, start:end] for part in parts), is_causal=True, scale=scaling, enable_gqa=True)
        for start, end in pairwise(cu_seq_lens_q.tolist())
    ]
    return torch.cat(pieces, dim=2).transpose(1, 2), None


AttentionInterface.register("varlen", varlen)


def bare_trainer(config, folder, *, attention="varlen", gpu=False, **settings):
    """The same weights at every call, with an adapter that has an effect."""
    torch.manual_seed(0)
    with torch.device("cuda" if gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)
    defaults = {"bf16": False, "activation_checkpointing": False, "max_steps": 1, "report_to": "none"}
    with mock.patch.object(async_grpo_trainer, "create_model_from_path", return_value=model):
        trainer = AsyncGRPOTrainer(
            model="random",
            args=AsyncGRPOConfig(str(folder), use_cpu=not gpu, **defaults | settings),
            train_dataset=Dataset.from_list([{"prompt": ""}]),
            processing_class=AutoTokenizer.from_pretrained(toy.MODEL),
            peft_config=LoraConfig(r=1, lora_alpha=2, target_modules="all-linear", task_type="CAUSAL_LM"),
            rollout_worker=SimpleNamespace(rollout_buffer=None),
            weight_transfer=object(),
        )
    for name, weight in trainer.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def ready(trainer, fsdp=False):
    """What `train` does first: mixed precision and checkpointing, and FSDP2 if there is a process group."""
    if trainer.args.activation_checkpointing:
        trainer.model.activation_checkpointing_enable()
    trainer.model = trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
    if fsdp:
        causal, dtype = trainer.model.get_base_model(), torch.bfloat16 if trainer.args.bf16 else None
        for module in (*causal.model.layers, causal.lm_head, trainer.model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype), reshard_after_forward=False)
    return trainer


def packed_row(seed, tokens, vocabulary, mean_length, zero_share=0.0):
    """Samples of varying length up to `tokens` in all, collated by TRL. A ninth of each is prompt."""
    rng, samples = random.Random(seed), []
    while (length := min(tokens, 4 + int(mean_length * rng.lognormvariate(-0.18, 0.6)))) < tokens or not samples:
        tokens -= length
        prompt = 1 + length // 9
        sample = {
            "input_ids": rng.choices(range(vocabulary), k=length),
            "completion_mask": [0] * prompt + [1] * (length - prompt),
            "old_log_probs": [0.0] * length,
            "advantage": 0.0 if rng.random() < zero_share else rng.choice([-0.6, 1.7]),
        }
        samples.append(sample | {"group_id": 0, "metrics": {}})
    return async_grpo_trainer.DataCollatorForRollout(pad_token_id=0)([[samples]])


@torch.no_grad()
def logprobs(trainer, row):
    row = trainer._prepare_inputs(row)
    inputs = {key: row[key] for key in ("input_ids", "position_ids", "completion_mask")}
    output = trainer.model(**inputs, labels=row["input_ids"], use_cache=False)
    return output["log_probs"].cpu(), output["entropy"].cpu()


def on_policy(trainer, row):
    """Make the row look sampled from this policy, so that no token is clipped."""
    return row | {"old_log_probs": torch.nn.functional.pad(logprobs(trainer, row)[0], (1, 0))}


def gradient(trainer, row):
    """TRL's `training_step`. Returns the loss, and the adapter's gradient as one vector."""
    trainer.model.zero_grad()
    loss = trainer.training_step(trainer.model, dict(row), None)
    parts = [weight.grad for weight in trainer.model.parameters() if weight.requires_grad]
    whole = [part.full_tensor() if isinstance(part, DTensor) else part for part in parts]
    return loss.item(), torch.cat([part.flatten() for part in whole]).float().cpu()


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()
