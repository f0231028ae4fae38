"""TRL's `kl`, for each replica apart. A replica that serves other weights than it claims stands out in it."""

from typing import Any

import torch
from transformers import TrainerCallback

from .samples import TrainedSamples

MOST_REPLICAS = 256


class ReplicaKl(TrainerCallback):
    """Logs `kl/replica_N`, `tokens/replica_N` and `staleness/replica_N` at each step. Make it on every rank."""

    def __init__(self, trainer: Any, samples: TrainedSamples) -> None:
        self._trainer, self._samples = trainer, samples
        self._sums = torch.zeros(2, MOST_REPLICAS, device=trainer.accelerator.device)  # of kl, and of tokens
        self._version = 0
        self._trls_loss, trainer.compute_loss = trainer.compute_loss, self._loss
        trainer.add_callback(self)

    def _loss(self, model: Any, inputs: dict[str, Any], *args: Any, **options: Any) -> Any:
        def observed(**arguments: Any) -> Any:
            outputs = model(**arguments)
            self._add(outputs["log_probs"].detach()[0], inputs)
            return outputs

        return self._trls_loss(observed, inputs, *args, **options)

    def _add(self, logprobs: torch.Tensor, inputs: dict[str, Any]) -> None:
        real = inputs["attention_mask"].bool()
        sampled, trained, replica = (inputs[key][real][1:] for key in ("old_log_probs", "completion_mask", "replicas"))
        counted = trained.bool() & (replica >= 0) & (replica < MOST_REPLICAS)
        log_ratio = torch.where(counted, logprobs.float() - sampled, 0)
        figures = torch.stack([log_ratio.expm1() - log_ratio, counted.float()])
        self._sums.index_add_(1, replica.clamp(0, MOST_REPLICAS - 1), figures)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._version = self._trainer.model_version  # a sync moves it before `on_step_end`

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        metrics = self._trainer._metrics["train"]
        kl, tokens = self._trainer.accelerator.reduce(self._sums, reduction="sum").tolist()
        self._sums.zero_()
        for replica, count in enumerate(tokens):
            if count:
                metrics[f"kl/replica_{replica}"].append(kl[replica] / count)
                metrics[f"tokens/replica_{replica}"].append(count)
        for origin in (sample["metrics"].origin for sample in self._samples.this_step):
            if origin.replica is not None:
                metrics[f"staleness/replica_{origin.replica}"].append(float(self._version - origin.version))
