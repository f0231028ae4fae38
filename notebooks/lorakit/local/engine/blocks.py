"""Who owns which block of the KV cache. Knows nothing of tensors."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile


class BlockPool:
    """Blocks are shared by reference count. A freed block keeps its contents until the pool needs it again."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self._free = OrderedDict.fromkeys(range(count))  # least recently used first
        self._users: Counter[int] = Counter()
        self._by_hash: dict[int, int] = {}
        self._hash_of: dict[int, int] = {}

    @property
    def usage(self) -> float:
        return 1 - len(self._free) / self.count

    def allocate(self, namespace: Hashable, reusable: Sequence[int], length: int) -> tuple[list[int], int] | None:
        """Blocks for `length` tokens, and how many tokens of `reusable` they already hold. None if there is no room."""
        known = takewhile(lambda digest: digest in self._by_hash, self._hashes(namespace, reusable))
        hits = [self._by_hash[digest] for digest in known]
        missing = -(-length // self.size) - len(hits)
        if missing + sum(block in self._free for block in hits) > len(self._free):
            return None
        for block in hits:
            self._free.pop(block, None)
        fresh = [self._free.popitem(last=False)[0] for _ in range(missing)]
        for block in self._hash_of.keys() & fresh:
            del self._by_hash[self._hash_of.pop(block)]
        self._users.update(hits + fresh)
        return hits + fresh, len(hits) * self.size

    def publish(self, namespace: Hashable, tokens: Sequence[int], blocks: Sequence[int]) -> None:
        """Offer the whole blocks of `tokens` to later requests."""
        for digest, block in zip(self._hashes(namespace, tokens), blocks, strict=False):
            if digest not in self._by_hash and block not in self._hash_of:
                self._by_hash[digest], self._hash_of[block] = block, digest

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # tails go first: a block is useless without those before it
            self._users[block] -= 1
            if not self._users[block]:
                self._free[block] = None

    def reset(self) -> bool:
        """Forget every cached prefix. Like vLLM, refuse while a request holds blocks."""
        if len(self._free) < self.count:
            return False
        self._by_hash.clear()
        self._hash_of.clear()
        return True

    def _hashes(self, namespace: Hashable, tokens: Sequence[int]) -> Iterator[int]:
        digest = hash(namespace)
        for end in range(self.size, len(tokens) + 1, self.size):
            yield (digest := hash((digest, *tokens[end - self.size : end])))
