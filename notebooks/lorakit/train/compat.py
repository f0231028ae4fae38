"""What TRL 1.14.2's async trainer needs to run on a laptop. Call `patch_trl` before building the trainer."""

import math
from collections.abc import Collection
from typing import Any

from accelerate import PartialState  # type: ignore[import-untyped]
from trl.experimental.async_grpo import async_grpo_trainer as trainer_module
from trl.experimental.async_grpo import async_rollout_worker as worker_module
from trl.experimental.async_grpo.vllm_client import VLLMClient
from trl.trainer.utils import patch_chunked_lm_head

from ..torch_quirks import head_chunk
from .counting_queue import CountingQueue
from .model import load_model


class RolloutWorker(worker_module.AsyncRolloutWorker):
    """For a script of your own: TRL's worker, which also works on macOS, ends quickly and is missed if it dies."""

    def __init__(self, *, queue_maxsize: int = 0, **options: Any) -> None:
        super().__init__(queue_maxsize=queue_maxsize, **options)
        self.rollout_buffer = CountingQueue(queue_maxsize, self._mp_ctx)

    def check_health(self, stale_after_s: float) -> None:
        super().check_health(stale_after_s)
        if self._process is not None and not self._process.is_alive():
            raise RuntimeError(f"The rollout worker has died, with exit code {self._process.exitcode}.")

    def stop(self) -> None:
        # Asked nicely, the worker waits 15 s to hand over samples that nobody will read.
        if self._process is not None and self._process.pid is not None:
            self._process.kill()
            self._process.join()
        self._process: Any = None


class Client(VLLMClient):
    """TRL's client, which asks only every 2 s whether the server is up."""

    def wait_for_server_ready(self, poll_interval_s: float = 0.25) -> None:
        if not PartialState._shared_state:  # TRL's logger needs it, and with no step left no trainer has set it up
            PartialState(cpu=True)
        super().wait_for_server_ready(poll_interval_s)


def _reduce_metric(key: str, values: list[Any], trls: Any = trainer_module._reduce_metric) -> float:
    """TRL sums a metric or takes its maximum by its name, which for a reward such as `total_score` is the user's."""
    return trls("reward" if key.startswith("rewards/") else key, values)


def _flops_per_token(config: Any, length: int, trls: Any = trainer_module.compute_flops_per_token) -> float:
    """TRL's count serves only the `perf/mfu_*` metrics, and raises on a configuration that is unlike Llama's."""
    try:
        return trls(config, length)
    except Exception:
        return math.nan


def patch_trl(*, attention: str | None = "sdpa", untie_head: bool = False, device: str = "cpu") -> None:
    """`attention=None` keeps TRL's FlashAttention-3. SDPA is safe: transformers splits packed rows by position."""

    def create_model(name: str, *, attn_implementation: str = "sdpa", **options: Any) -> Any:
        return load_model(name, attention=attention or attn_implementation, untie_head=untie_head, **options)

    def patch_head(model: Any, chunk_size: int, **options: Any) -> None:
        vocabulary = len(model.lm_head.weight)
        patch_chunked_lm_head(model, head_chunk(vocabulary, device), **options)

    trainer_module.create_model_from_path = create_model
    trainer_module.patch_chunked_lm_head = patch_head
    trainer_module.compute_flops_per_token = _flops_per_token
    trainer_module._reduce_metric = _reduce_metric
    trainer_module.AsyncRolloutWorker = RolloutWorker
    trainer_module.VLLMClient = Client
    worker_module.is_vllm_available = lambda: True  # the worker only ever speaks HTTP


def save_adapter(trainer: Any, folder: str) -> None:
    """Gather the adapter from all ranks and publish it by rename. Every rank must call this."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    trainer_module.save_lora_adapter(model, trainer.accelerator, model.active_adapters[0], folder)


def plain_responses(tokenizer: Any, stops: Collection[int] = ()) -> Any:
    """Tell TRL that a reply is all text. It knows few chat templates, and neither Qwen2.5-Math's nor the toy's."""
    turn = [{"role": "user", "content": "?"}]
    closed = tokenizer.apply_chat_template(turn, tokenize=False)
    opened = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    endings = [tokenizer.eos_token, *(tokenizer.decode([token]) for token in stops)]
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": opened.removeprefix(closed) or closed.rpartition("?")[2],
        "fields": {"content": {"close": endings, "content": "text"}},
    }
    return tokenizer
