import math
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from lorakit.train.replica_kl import ReplicaKl


def test_each_replicas_distance_counts_only_its_own_trained_tokens():
    # After the first token: a prompt's token, two of replica 0, one of replica 2, one of nobody's, and padding.
    inputs = {
        "attention_mask": [1, 1, 1, 1, 1, 1, 0],
        "completion_mask": [0, 0, 1, 1, 1, 1, 0],
        "replicas": [0, 0, 0, 0, 2, -1, -1],
        "old_log_probs": [math.log(p) for p in (1, 1, 0.4, 1, 0.5, 0.1, 1)],
    }
    trainers = torch.tensor([[0.01, 0.6, 1, 0.5, 0.9]]).log()
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", reduce=lambda sums, reduction: sums),
        compute_loss=lambda model, inputs: model(),
        add_callback=lambda callback: None,
        _metrics={"train": defaultdict(list)},
    )
    callback = ReplicaKl(trainer, SimpleNamespace(this_step=[]))
    trainer.compute_loss(lambda: {"log_probs": trainers}, {key: torch.tensor([row]) for key, row in inputs.items()})
    callback.on_step_end(None, None, None)

    logged = {name: value for name, (value,) in trainer._metrics["train"].items()}
    first = {"kl": (0.5 - math.log(1.5)) / 2, "shift": 0.2 / 0.25, "doubt": 0.25, "tokens": 2}
    third = {"kl": 0, "shift": 0, "doubt": 0.25, "tokens": 1}
    expected = {f"{name}/replica_{n}": value for n, row in ((0, first), (2, third)) for name, value in row.items()}
    assert logged == pytest.approx(expected, abs=1e-6)
    assert logged["shift/replica_0"] == pytest.approx(math.log(0.6 / 0.4) - math.log(0.4 / 0.6), rel=0.02)
