"""Async GRPO with a rank-1 adapter. Every field of AsyncGRPOConfig is a flag."""

import multiprocessing.queues
import sys

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoTokenizer, HfArgumentParser, set_seed
from trl.experimental import async_grpo as trl

# The published run 5. It trained on two GPUs, and here one does the work of both.
SETTINGS = dict(max_steps=500, learning_rate=4e-5, adam_beta2=0.95, save_steps=50)
SETTINGS |= dict(token_budget=16_384, gradient_accumulation_steps=12)
SETTINGS |= dict(gradient_checkpointing=False, max_completion_length=3000)
SETTINGS |= dict(max_inflight_tasks=384, queue_maxsize=768, weight_sync_steps=4)

if "--use_cpu" in sys.argv:  # ONLY FOR THE TOY ON A CPU: with a GPU, delete this block
    SETTINGS |= dict(bf16=False, learning_rate=3e-3, max_completion_length=48)
    SETTINGS |= dict(token_budget=0, per_device_train_batch_size=4, max_steps=60)
    SETTINGS |= dict(gradient_accumulation_steps=8, weight_sync_steps=1)
    SETTINGS |= dict(max_inflight_tasks=32, queue_maxsize=16)
    create = trl.async_grpo_trainer.create_model_from_path  # TRL wants FlashAttention-3
    trl.async_grpo_trainer.create_model_from_path = lambda name, **_: create(name)
    trl.async_rollout_worker.is_vllm_available = lambda: True  # it only speaks HTTP
    trl.async_rollout_worker.AsyncRolloutWorker.stop = lambda _: None  # waits 15 s
    if sys.platform == "darwin":  # TRL logs a queue's size, which macOS cannot tell
        multiprocessing.queues.Queue.qsize = lambda _: 0


def boxed(completions: list[list[dict]], answer: list[str], **_: object) -> list[float]:
    """The reward: 1 if a reply's last box holds the answer, letter for letter."""
    rewards = []
    for messages, right in zip(completions, answer, strict=True):
        boxes = messages[-1].get("content", "").split("\\boxed{")[1:]
        rewards.append(1.0 if boxes and boxes[-1].startswith(right + "}") else 0.0)
    return rewards


if __name__ == "__main__":  # TRL's rollout process imports this file again
    parser = HfArgumentParser(trl.AsyncGRPOConfig, description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", default="sail/Sanity-Test-R1D-1.5B")
    parser.set_defaults(**SETTINGS, vllm_server_timeout=900)
    config, args = parser.parse_args_into_dataclasses()
    # Otherwise transformers would download GPU code of no fixed version.
    config.model_init_kwargs = (config.model_init_kwargs or {}) | {"use_kernels": False}

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.response_template = {  # where a reply starts and ends, in ChatML
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"content": {"close": [tokenizer.eos_token], "content": "text"}},
    }

    def fits(row: dict) -> bool:  # one request past --max-model-len would end the run
        text = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
        return len(text["input_ids"]) + config.max_completion_length <= 4096

    data = load_dataset(args.data, split="train").filter(fits).shuffle(config.seed)
    if "reward_model" in data.column_names:  # where the published data has its answers
        data = data.map(lambda row: {"answer": row["reward_model"]["ground_truth"]})

    set_seed(config.seed)  # TRL sets its seed only after it has made the adapter
    trainer = trl.AsyncGRPOTrainer(
        model=args.model,
        args=config,
        train_dataset=data,
        reward_funcs=boxed,
        processing_class=tokenizer,
        peft_config=LoraConfig(r=1, lora_alpha=2, target_modules="all-linear"),
    )
    trainer.train(config.resume_from_checkpoint)  # the last step saves a checkpoint too
