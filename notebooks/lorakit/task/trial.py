"""Tries the user's rewards, tools and environment in a process like training's. The launcher runs this file.

It reads a trial from a JSON file, and replaces that file's content with what it found or the error.
"""

import asyncio
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import RewardError
from ..keys import Copies, Recipe
from .calls import _give_process_to_users_code
from .reward import score
from .tools import Toolbox
from .user_reward import rewards_of


def rewards(trial: dict[str, Any]) -> list[list[float | None]]:
    """For each reward, its value for every reply."""
    values: list[list[float | None]] = []
    for reward in rewards_of(_recipe(trial), trial["stops"]).values():
        reward.strict = True
        values.append([])
        for problem, replies, ids in trial["groups"]:
            texts = [reply if isinstance(reply, str) else "" for reply in replies]
            values[-1] += score(partial(reward, completion_texts=texts), problem, replies, ids)
    return values


def tools(trial: dict[str, Any]) -> dict[str, Any]:
    """The tools as the model is told of them, and each problem's prompt as the environment completes it."""
    from transformers.utils import get_json_schema

    recipe = _recipe(trial)
    toolbox, prompts = Toolbox(recipe), []
    for problem, *_ in trial["groups"]:
        prompt, callables, environment = toolbox.opening(problem)
        prompts.append(prompt)
        if not asyncio.run(toolbox.reward_of(environment)) and not recipe.rewards:
            raise RewardError(f"reward is empty, so environment={recipe.environment} needs a get_reward method.")
    schemas: dict[str, Any] = {}
    for tool in callables:
        try:
            schema = get_json_schema(tool)
        except Exception as error:
            rule = "must be a function with type hints, and a docstring that has each argument under `Args:`"
            raise RewardError(f"The tool {getattr(tool, '__name__', tool)!r} {rule}. {error}") from None
        if schemas.setdefault(tool.__name__, schema) is not schema:
            raise RewardError(f"Two tools are named {tool.__name__}.")
    return {"tools": list(schemas.values()), "prompts": prompts}


def _recipe(trial: dict[str, Any]) -> Recipe:
    files = {label: Path(file) for label, file in trial["code"].items()}
    return Recipe(**trial["recipe"]).with_copies(Copies(files=files))


if __name__ == "__main__":
    _give_process_to_users_code()
    file = Path(sys.argv[1])
    asked = json.loads(file.read_text())
    try:
        found = tools(asked) if Recipe(**asked["recipe"]).has_tools else {}
        values = ThreadPoolExecutor(1).submit(rewards, asked).result() if asked["on_a_thread"] else rewards(asked)
        file.write_text(json.dumps(found | {"rewards": values}))
    except RewardError as error:
        file.write_text(json.dumps({"error": str(error)}))
    os._exit(0)  # whatever threads the reward has left running
