"""Tries a reward on made-up replies, in a process like training's. The launcher runs this file.

It reads a trial from a JSON file, and replaces that file's content with the rewards or the error.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..errors import RewardError
from ..recipe import Recipe
from .reward import score
from .user_reward import reward_of


def rewards(trial: dict[str, Any]) -> list[float | None]:
    folder = trial["folder"] and Path(trial["folder"])
    reward = reward_of(Recipe(**trial["recipe"]), trial["stops"], folder)
    reward.strict = True
    return [value for group in trial["groups"] for value in score(reward, *group)]


if __name__ == "__main__":
    file = Path(sys.argv[1])
    asked = json.loads(file.read_text())
    try:
        found = ThreadPoolExecutor(1).submit(rewards, asked).result() if asked["on_a_thread"] else rewards(asked)
        file.write_text(json.dumps({"rewards": found}))
    except RewardError as error:
        file.write_text(json.dumps({"error": str(error)}))
    os._exit(0)  # whatever threads the reward has left running
