"""A run's own problems, as if they had just been read from their file: to score the run, or to repeat it."""

import random
from pathlib import Path

from .. import runfolder
from ..recipe import Recipe
from .data import ASK_FOR_BOX, Problem
from .prompts import to_messages, with_system_prompt


def training_order(count: int, seed: int) -> list[int]:
    """Which of the data set's problems a run puts first, second, and so on.

    TRL reads its data set in order.
    """
    order = list(range(count))
    random.Random(seed).shuffle(order)
    return order


def stored_problems(recipe: Recipe) -> list[Problem]:
    """For a recipe whose `dataset` is a run's copy.

    They get this recipe's system prompt and suffix, not the run's.
    """
    file = Path(recipe.dataset_source)
    made_with = Recipe(**runfolder.read_run(file.parent)["recipe"])
    problems = runfolder.read_rows(file)
    if file.name == runfolder.PROBLEMS:
        by_place = dict(zip(training_order(len(problems), made_with.seed), problems, strict=True))
        problems = [by_place[place] for place in range(len(problems))]

    for problem in problems:
        if recipe.prompt_suffix != made_with.prompt_suffix:
            asked = [message for message in problem["prompt"] if message["role"] == "user"]
            for message in asked[-1:]:
                message["content"] = message["content"].removesuffix(made_with.prompt_suffix or ASK_FOR_BOX)
            problem["prompt"] = to_messages(problem["prompt"], recipe.prompt_suffix, may_be_empty=True)
        if recipe.system_prompt != made_with.system_prompt:
            messages = problem["prompt"][1:] if made_with.system_prompt else problem["prompt"]
            problem["prompt"] = with_system_prompt(messages, recipe.system_prompt)
    return problems
