"""How small an adapter the policy check can see in bfloat16, where rounding depends on what shares the batch."""

import random
import tempfile
from pathlib import Path
from statistics import mean, median

from lorakit.local import toy
from lorakit.local.engine.core import Engine, EngineConfig, Request
from lorakit.local.engine.sampling import Sampling
from lorasync.sync.policy_check import NOISE_16_BIT, TEXTS, TOP_TOKENS, gap
from lorasync.sync.strength import strength
from support.adapters import random_adapter
from support.results import save

MODELS = {"toy": str(toy.MODEL), "SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SCALES = (0, 1e-5, 1e-4, 5e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)  # the standard deviation of B, at rank 1 and alpha 2


def score(engine, adapter, rng):
    """The probe's log-probabilities, in a batch with some other traffic."""
    settings = Sampling(1, temperature=0, logprobs=TOP_TOKENS)
    probes = [Request(engine.tokenizer.encode(text), settings, adapter, str(rng.random())) for text in TEXTS]
    others = [Request(rng.choices(range(200), k=rng.randint(1, 30)), Sampling(1)) for _ in range(rng.randint(0, 5))]
    engine.generate(*others, *probes)
    return [list(request.logprobs[0].values()) for request in probes]


def measure(model, folder):
    rng = random.Random(0)
    exact, half = (Engine(EngineConfig(model, dtype=dtype, max_model_len=256)) for dtype in ("float32", "bfloat16"))
    rows = []
    for scale in SCALES:
        random_adapter(folder, 0, scale=scale, model=model)
        true_gap = gap(score(exact, exact.load("a", str(folder)), rng), score(exact, None, rng))
        adapter = half.load("a", str(folder))
        gaps = [gap(score(half, adapter, rng), score(half, None, rng)) for _ in range(6 if scale else 30)]
        seen = {"smallest": min(gaps), "median": median(gaps), "largest": max(gaps), "float32": true_gap}
        rows.append({"scale": scale, **{key: float(f"{value:.2g}") for key, value in seen.items()}})
        rows[-1] |= {
            "strength": float(f"{strength(folder):.2g}"),
            "exactly_zero": mean(g == 0 for g in gaps),
            "witness": mean(g > NOISE_16_BIT for g in gaps),
        }
        print(rows[-1], flush=True)
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save("policy-check", {name: measure(model, Path(folder)) for name, model in MODELS.items()})
