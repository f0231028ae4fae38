"""Named recipes, as changes to the defaults. presets.toml has their settings and the reasons."""

import tomllib
from pathlib import Path
from typing import Any

_TABLES = tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))


def _settings(name: str) -> dict[str, Any]:
    own = dict(_TABLES[name])
    inherited = _settings(own.pop("like")) if "like" in own else {}
    return inherited | own


PRESETS = {name: _settings(name) for name in _TABLES if not name.startswith("_")}
PUBLISHED = {name: PRESETS[name] for name in ("run1", "run2", "run3", "run4", "run5")}
ON_A_CPU, _ON_A_GPU = _settings("_on_a_cpu"), _settings("_on_a_gpu")


def for_a_real_model(device: str, max_tokens: int = 0) -> dict[str, Any]:
    """Longer replies go through the trainer in smaller micro-batches, so that a step's memory stays the same."""
    sizes = ON_A_CPU if device == "cpu" else _ON_A_GPU
    tokens_a_row = sizes["micro_batch"] * sizes["max_tokens"]
    samples_a_step = sizes["micro_batch"] * sizes["accumulation"]
    reply = max_tokens or sizes["max_tokens"]
    micro_batch = next((size for size in (8, 4, 2) if size * reply <= tokens_a_row), 1)
    return sizes | {"micro_batch": micro_batch, "accumulation": samples_a_step // micro_batch}
