"""Chooses a replica for a prompt from what each was sent before. No I/O, and no view of the caches.

Two rules follow the KV cache. Both send a prompt to the replica with the longest matching prefix
unless that one is too busy, and both must ignore a match that is only the chat template:

published   A block is common once every replica has served it or two different blocks have followed
            it. Only a match beyond the last common block counts.
prefix      A match that covers a whole earlier prompt is a sibling rollout or a next turn, and
            counts in full. Any other is worth the share of the remaining prefill that it saves. It
            tolerates that share of half of `imbalance`, which leaves half for its siblings.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice, pairwise
from typing import Literal, NamedTuple, get_args

Rule = Literal["prefix", "published", "round_robin"]
RULES: tuple[Rule, ...] = get_args(Rule)
CHARACTERS_PER_TOKEN = 4


class Decision(NamedTuple):
    """Where a prompt goes. A `spill` had a full match on a replica that was too busy."""

    replica: int
    kind: Literal["affinity", "spill", "unmatched"]
    matched_blocks: int  # on the chosen replica


def default_imbalance(rule: Rule, group_size: int = 8) -> int:
    """The published rule allows one group, which splits one of two that start together."""
    return group_size if rule == "published" else 2 * group_size


def block_hashes(prompt: Sequence[int] | str, block_size: int, namespace: Hashable = None) -> list[int]:
    """One hash a whole block, each covering all that comes before it, as in vLLM.

    Text is not tokenised, so its blocks are approximate, and its remainder counts as one more.
    """
    blocks: Iterable[Hashable]
    if isinstance(prompt, str):
        size = block_size * CHARACTERS_PER_TOKEN
        blocks = (prompt[start : start + size] for start in range(0, len(prompt), size))
    else:
        blocks = zip(*[iter(prompt)] * block_size, strict=False)
    digest = hash(namespace)
    return [digest := hash((digest, block)) for block in blocks]


class Router:
    """`Router(2).route(prompt, {0: 3, 1: 5})` chooses a replica, and remembers the choice."""

    def __init__(
        self,
        replicas: int,
        rule: Rule = "prefix",
        block_size: int = 16,
        imbalance: int | None = None,
        capacity: int = 200_000,
    ) -> None:
        if rule not in RULES:
            raise ValueError(f"The routing rule must be one of {', '.join(RULES)}, not {rule!r}.")
        self.replicas, self.rule, self.block_size = replicas, rule, block_size
        self.imbalance = default_imbalance(rule) if imbalance is None else imbalance
        self.capacity = capacity
        self._served_by: dict[int, int] = {}  # block hash -> a bit a replica; oldest first
        self._prompt_ends: set[int] = set()
        self._successor: dict[int, int | None] = {}  # None once there have been two
        self._last = -1
        self._latest: tuple[object, list[int]] = None, []

    def route(self, prompt: Sequence[int] | str, load: Mapping[int, int], namespace: Hashable = None) -> Decision:
        """`load` is the requests open on each eligible replica. `namespace` separates caches."""
        if self.rule == "round_robin":
            self._last = self._in_turn(load)
            return Decision(self._last, "unmatched", 0)
        hashes, is_text = self._hashes(prompt, namespace), isinstance(prompt, str)
        depth = {replica: self.matched_blocks(hashes, replica) for replica in load}
        least = min(load.values())
        idle = self._in_turn([replica for replica in load if load[replica] == least])
        best = min(load, key=lambda replica: (-depth[replica], load[replica], replica != idle))
        worth = self._worth(hashes, depth[best], depth[idle], is_text)
        extra_load = load[best] - least

        if worth and extra_load <= worth * self.imbalance:
            decision = Decision(best, "affinity", depth[best])
        else:
            self._last = idle
            decision = Decision(idle, "spill" if worth == 1 else "unmatched", depth[idle])
        self._remember(hashes, decision, has_remainder=is_text)
        return decision

    def matched_blocks(self, hashes: Sequence[int], replica: int) -> int:
        # Whoever served a block served all before it, so the first miss can be found by bisection.
        served_by, bit = self._served_by, 1 << replica
        return bisect_left(hashes, True, key=lambda digest: not served_by.get(digest, 0) & bit)

    def common_blocks(self, hashes: Sequence[int]) -> int:
        """The published rule's common prefix, in blocks."""
        everyone = (1 << self.replicas) - 1
        for count in range(len(hashes), 0, -1):
            digest = hashes[count - 1]
            if self._served_by.get(digest) == everyone or self._successor.get(digest, 0) is None:
                return count
        return 0

    def forget(self, replica: int) -> None:
        """The replica's cache may be gone."""
        others = ~(1 << replica)
        self._served_by = {digest: bits & others for digest, bits in self._served_by.items()}

    def _hashes(self, prompt: Sequence[int] | str, namespace: Hashable) -> list[int]:
        if (prompt, self.block_size, namespace) != self._latest[0]:  # siblings come in a row
            key = (prompt[:], self.block_size, namespace)
            self._latest = key, block_hashes(*key)
        return self._latest[1]

    def _worth(self, hashes: list[int], best: int, idle: int, is_text: bool) -> float:
        """The share of `imbalance` that a match of `best` blocks is worth, beside one of `idle`."""
        if self.rule == "published":
            return float(best > self.common_blocks(hashes))
        covers_a_prompt = best > 0 and hashes[best - 1] in self._prompt_ends
        other_remainder = is_text and best == len(hashes) - 1  # so it is a new prompt after all
        if covers_a_prompt and not other_remainder:
            return 1.0
        saved, remaining = best - idle, len(hashes) - idle
        return saved / max(remaining, 1) / 2

    def _in_turn(self, replicas: Iterable[int]) -> int:
        return min(replicas, key=lambda replica: (replica - self._last - 1) % self.replicas)

    def _remember(self, hashes: list[int], decision: Decision, has_remainder: bool) -> None:
        served_by, bit = self._served_by, 1 << decision.replica
        if decision.matched_blocks < len(hashes):  # a sibling teaches nothing new
            for digest in reversed(hashes):  # so that no block is evicted before those after it
                served_by[digest] = served_by.pop(digest, 0) | bit
        if self.rule == "published":
            for digest, following in pairwise(hashes):
                if self._successor.setdefault(digest, following) != following:
                    self._successor[digest] = None
        else:
            self._prompt_ends.update(hashes[-2 if has_remainder else -1 :])
        if len(served_by) > self.capacity:
            for digest in list(islice(served_by, len(served_by) - self.capacity * 9 // 10)):
                del served_by[digest]
                self._successor.pop(digest, None)
                self._prompt_ends.discard(digest)
