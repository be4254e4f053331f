"""The KV cache's blocks: who uses each, and which prefix it holds."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import blake2b


def root_digest(cache_salt: str | None) -> bytes:
    """What comes before a prompt's first block, so that prompts with other mm_hashes share none."""
    return blake2b(ascii(cache_salt).encode(), digest_size=20).digest()


def digest(before: bytes, tokens: Sequence[int], salt: bytes = b"") -> bytes:
    """Names a block by its tokens and all that came before. A collision would be a wrong result."""
    return blake2b(before + array("i", tokens).tobytes() + salt, digest_size=20).digest()


class Blocks:
    def __init__(self, count: int) -> None:
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Still cached, oldest first.
        self._users: Counter[int] = Counter()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, name: bytes) -> int | None:
        return self._by_digest.get(name)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The shared blocks and then `count` others, or None if there are too few."""
        if count + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._vacant() for _ in range(count))]
        self._users.update(blocks)
        return blocks

    def publish(self, block: int, name: bytes) -> None:
        if name not in self._by_digest:
            self._by_digest[name], self._digests[block] = block, name

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A prefix's end is the first to go.
            self._users[block] -= 1
            if not self._users[block] and block in self._digests:
                self._idle[block] = None
            elif not self._users[block]:
                self._empty.append(block)

    def forget_prefixes(self) -> None:
        self._empty += self._idle
        for table in (self._idle, self._by_digest, self._digests):
            table.clear()

    def _vacant(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block
