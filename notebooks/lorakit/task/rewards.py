"""A recipe's rewards as one: each is asked for a group's values, and those are weighed and added."""

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .chat import Conversation
from .replies import as_text
from .scores import SOLVED, Try

Values = list[float | None]  # one for each reply of a group


class Term(NamedTuple):
    """One reward. `name` is its curve's, and `score` takes what `columns_for` gives."""

    name: str
    score: Callable[[dict[str, Any]], Awaitable[Values]]
    weight: float = 1.0


class Rewards:
    """Turns a group of conversations into tries. An environment's own reward is one more term, of weight 1.

    The first term says what is solved, unless `solved_by` names another, `environment` or `total`.
    """

    def __init__(self, terms: Sequence[Term], solved_by: str = "") -> None:
        self._terms, self._solved_by = terms, solved_by

    async def values(
        self,
        problem: Mapping[str, Any],
        talks: Sequence[Conversation],
    ) -> dict[str, Values]:
        """Each term's, unweighted."""
        columns = columns_for(problem, talks)
        return {term.name: await term.score(columns) for term in self._terms}

    async def grade(self, problem: Mapping[str, Any], talks: Sequence[Conversation]) -> list[Try]:
        values = await self.values(problem, talks)
        weights = {term.name: term.weight for term in self._terms}
        judges = dict(values)
        for name in dict.fromkeys(name for talk in talks for name in talk.own_rewards):
            values[name] = judges["environment"] = [talk.own_rewards.get(name) for talk in talks]
            weights[name] = 1.0
        judges["total"] = totals = weighted_sum(values, weights, len(talks))
        deciding = judges.get(self._solved_by, next(iter(judges.values())))
        is_a_sum = not self._terms or list(weights.values()) != [1.0]

        tries = []
        for reply, talk in enumerate(talks):
            terms = {name: each[reply] for name, each in values.items()} if is_a_sum else None
            tries.append(try_of(talk, totals[reply], deciding[reply], terms))
        return tries

    def terms(self, one: Try) -> dict[str, float | None]:
        """A try's unweighted rewards by name, also where there is only one."""
        return one.rewards or {term.name: one.reward for term in self._terms}


def try_of(
    talk: Conversation,
    reward: float | None,
    deciding: float | None,
    terms: dict[str, float | None] | None = None,
) -> Try:
    right = (deciding or 0) >= SOLVED
    return Try(as_text(talk.completion), reward, len(talk.ids), talk.ending, talk.replica, terms, right)


def weighted_sum(values: Mapping[str, Values], weights: Mapping[str, float], size: int) -> Values:
    """A term that is None for the whole group does not apply to this problem, and is dropped.

    A reply for which another term is None gets no sum. A part of one would rank it below replies
    that are no better.
    """
    counted = [name for name in values if weights[name] and values[name].count(None) < size]
    totals: Values = []
    for reply in range(size):
        own = {name: values[name][reply] for name in counted}
        parts = [weights[name] * value for name, value in own.items() if value is not None]
        is_whole = parts and len(parts) == len(counted)
        totals.append(sum(parts) if is_whole else None)
    return totals


def columns_for(problem: Mapping[str, Any], talks: Sequence[Conversation]) -> dict[str, Any]:
    """What a reward is called with: lists, with an entry for each reply, as in TRL."""
    columns = {name: [copy.deepcopy(value) for _ in talks] for name, value in problem.items()}
    del columns["prompt"]
    return {
        "prompts": [talk.prompt for talk in talks],  # an environment may open each one differently
        "completions": [talk.completion for talk in talks],
        "completion_ids": [talk.ids for talk in talks],
        "completion_texts": [talk.written for talk in talks],
        **columns,
    }
