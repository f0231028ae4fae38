"""What TRL 1.14.2's async trainer needs to run on a laptop. Call `patch_trl` before building the trainer."""

import multiprocessing.queues
from typing import Any

from trl.experimental.async_grpo import async_grpo_trainer as trainer_module
from trl.experimental.async_grpo import async_rollout_worker as worker_module
from trl.trainer.utils import create_model_from_path


class CountingQueue(multiprocessing.queues.Queue):
    """A queue that counts its own items. The standard `qsize` raises on macOS, and TRL calls it for every sample."""

    def __init__(self, maxsize: int, ctx: Any) -> None:
        super().__init__(maxsize, ctx=ctx)
        self._count = ctx.Value("i", 0)

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._count

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])
        self._count = state[1]

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(obj, block, timeout)
        self._add(1)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        item = super().get(block, timeout)
        self._add(-1)
        return item

    def qsize(self) -> int:
        return max(0, self._count.value)  # a get can be counted before its put

    def _add(self, change: int) -> None:
        with self._count.get_lock():
            self._count.value += change


class RolloutWorker(worker_module.AsyncRolloutWorker):
    def __init__(self, *, queue_maxsize: int = 0, **options: Any) -> None:
        super().__init__(queue_maxsize=queue_maxsize, **options)
        self.rollout_buffer = CountingQueue(queue_maxsize, self._mp_ctx)

    def stop(self) -> None:
        # Asked nicely, the worker waits 15 s to hand over samples that nobody will read.
        if self._process is not None and self._process.pid is not None:
            self._process.kill()
            self._process.join()
        self._process: Any = None


def patch_trl(*, attention: str | None = "sdpa", untie_head: bool = False) -> None:
    """`attention=None` keeps TRL's FlashAttention-3. SDPA is safe: transformers splits packed rows by position."""

    def create_model(name: str, **options: Any) -> Any:
        model = create_model_from_path(name, **options | ({"attn_implementation": attention} if attention else {}))
        if untie_head and model.config.tie_word_embeddings:  # FSDP2 cannot shard one tensor into two groups
            head = model.get_output_embeddings()
            head.weight = type(head.weight)(head.weight.detach().clone())
            model.config.tie_word_embeddings = False
        return model

    trainer_module.create_model_from_path = create_model
    trainer_module.AsyncRolloutWorker = RolloutWorker
    worker_module.is_vllm_available = lambda: True  # the worker only ever speaks HTTP


def name_adapters(trainer: Any, prefix: str) -> None:
    """Publish versions as `{prefix}-vN`, in folders of that name."""
    trainer._lora_name = prefix
    if trainer.rollout_worker:
        trainer.rollout_worker._loop_kwargs["lora_name"] = prefix


def save_adapter(trainer: Any, folder: str) -> None:
    """Gather the adapter from all ranks and publish it by rename. Every rank must call this."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    trainer_module.save_lora_adapter(model, trainer.accelerator, model.active_adapters[0], folder)


def plain_responses(tokenizer: Any) -> Any:
    """Tell TRL that a reply is all text. It knows few chat templates, and neither Qwen2.5-Math's nor the toy's."""
    turn = [{"role": "user", "content": "?"}]
    closed, opened = (
        tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=g) for g in (False, True)
    )
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": opened.removeprefix(closed) or closed.rpartition("?")[2],
        "fields": {"content": {"close": tokenizer.eos_token, "content": "text"}},
    }
    return tokenizer
