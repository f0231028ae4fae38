"""`skip_zero_advantages`: samples that add nothing to the gradient stay out of forward and backward."""

from typing import Any


def without_zero_advantages(inputs: dict[str, Any], metrics: dict[str, list[Any]]) -> dict[str, Any]:
    """A micro-batch in which those samples are marked as padding. Adds their share to the trainer's `metrics`.

    TRL counts tokens and rewards before this point, so the loss's divisor and the logged rewards stay as they were.
    `ratio`, `kl` and `entropy` then describe only the samples that are kept.
    """
    real = inputs["attention_mask"].bool()
    kept = real & (inputs["advantages"] != 0)
    if not kept.any():  # keep the first sample: the other ranks wait for this one's part in each collective
        sample_numbers = (inputs["position_ids"] == 0).cumsum(-1)
        kept = real & (sample_numbers == 1)
    skipped = real & ~kept
    metrics["batch/skipped_token_frac"].append((int(skipped.sum()), int(real.sum())))
    return inputs | {"attention_mask": kept}


def skip_zero_advantages(trainer: Any) -> None:
    """Make TRL's AsyncGRPOTrainer leave out the samples that have no advantage. Call it before `train`."""
    if trainer.aux_loss_enabled:
        raise ValueError("A mixture of experts has a router loss on every token, so no sample can be skipped.")
    trls_loss = trainer.compute_loss

    def compute_loss(model: Any, inputs: dict[str, Any], *args: Any, **options: Any) -> Any:
        inputs = without_zero_advantages(inputs, trainer._metrics["train"])
        return trls_loss(model, inputs, *args, **options)

    trainer.compute_loss = compute_loss
