"""How far each replica's probabilities are from the trainer's. One that serves older weights stands out.

`kl` is TRL's, which a few rare tokens dominate. `shift` is far steadier: the mean change in the sampled tokens' log
odds, in which a token of probability p has the weight p(1 - p). `doubt` is the sum of those weights.
"""

from typing import Any

import torch
from transformers import TrainerCallback

from .samples import TrainedSamples

MOST_REPLICAS = 256


class ReplicaKl(TrainerCallback):
    """Logs `kl`, `shift`, `doubt`, `tokens` and `staleness` as `NAME/replica_N`. Make it on every rank."""

    def __init__(self, trainer: Any, samples: TrainedSamples) -> None:
        self._trainer, self._samples = trainer, samples
        self._sums = torch.zeros(4, MOST_REPLICAS, device=trainer.accelerator.device)  # see `_add`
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
        ours, theirs = logprobs.float().exp(), sampled.exp()
        middle = (ours + theirs) / 2
        # To first order, p moves by p(1 - p) times the change in its log odds.
        moved, doubt = (ours - theirs).abs(), middle * (1 - middle)
        figures = torch.stack([log_ratio.expm1() - log_ratio, moved, doubt, counted.float()]).where(counted, 0)
        self._sums.index_add_(1, replica.clamp(0, MOST_REPLICAS - 1), figures)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._version = self._trainer.model_version  # a sync moves it before `on_step_end`

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        metrics = self._trainer._metrics["train"]
        kl, moved, doubt, tokens = self._trainer.accelerator.reduce(self._sums, reduction="sum").tolist()
        self._sums.zero_()
        for replica, count in enumerate(tokens):
            if count:
                metrics[f"kl/replica_{replica}"].append(kl[replica] / count)
                metrics[f"tokens/replica_{replica}"].append(count)
            if doubt[replica] > 0:
                metrics[f"shift/replica_{replica}"].append(moved[replica] / doubt[replica])
                metrics[f"doubt/replica_{replica}"].append(doubt[replica])
        for origin in (sample["metrics"].origin for sample in self._samples.this_step):
            if origin.replica is not None:
                metrics[f"staleness/replica_{origin.replica}"].append(float(self._version - origin.version))
