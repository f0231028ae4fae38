"""Named recipes, as changes to the defaults."""

from typing import Any

# What `laptop` becomes with any model but the toy: a Hub model is hundreds of times larger.
ON_A_CPU: dict[str, Any] = {
    "learning_rate": 2e-4,
    "group_size": 4,
    "micro_batch": 1,
    "max_tokens": 64,
    "context": 512,
    "in_flight": 8,
    "queue_size": 8,
}

PRESETS: dict[str, dict[str, Any]] = {"laptop": {}}
