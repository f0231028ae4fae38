import math
from types import SimpleNamespace

import pytest
import torch

from lorakit.train.replica_kl import ReplicaKl


def test_each_replicas_distance_counts_only_its_own_trained_tokens():
    # Two tokens of replica 0, one of replica 2, and one of nobody's.
    distance = ReplicaKl("cpu")
    trainers, samplers = torch.tensor([[0.6, 1, 0.5, 0.9], [0.4, 1, 0.5, 0.1]]).log()
    distance.add(trainers, samplers, torch.tensor([0, 0, 2, -1]))
    logged = distance.take(SimpleNamespace(reduce=lambda sums, reduction: sums))

    first = {"kl": (0.5 - math.log(1.5)) / 2, "shift": 0.2 / 0.25, "doubt": 0.25, "tokens": 2}
    third = {"kl": 0, "shift": 0, "doubt": 0.25, "tokens": 1}
    expected = {f"{name}/replica_{n}": value for n, row in ((0, first), (2, third)) for name, value in row.items()}
    assert logged == pytest.approx(expected, abs=1e-6)
    assert logged["shift/replica_0"] == pytest.approx(math.log(0.6 / 0.4) - math.log(0.4 / 0.6), rel=0.02)
