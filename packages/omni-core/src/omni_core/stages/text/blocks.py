"""Tracks the KV cache's blocks: how many sequences use each, and which prefix it holds."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

_DIGEST_BYTES = 20  # A collision would be a wrong result, so the hash is a cryptographic one.


def root_digest(cache_salt: str | None) -> bytes:
    """Returns the digest that starts a prompt's chain. Prompts with other salts share no block."""
    return blake2b(ascii(cache_salt).encode(), digest_size=_DIGEST_BYTES).digest()


def block_digest(previous: bytes, tokens: Sequence[int], mm_hash: bytes = b"") -> bytes:
    """Returns a digest of a block's tokens and multimodal inputs, and of all that came before."""
    content = previous + array("i", tokens).tobytes() + mm_hash
    return blake2b(content, digest_size=_DIGEST_BYTES).digest()


class BlockPool:
    """A BlockPool hands out the KV cache's blocks, and keeps released ones as a prefix cache."""

    def __init__(self, count: int) -> None:
        self._empty = list(reversed(range(count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Cached but unused, oldest first.
        self._ref_counts: Counter[int] = Counter()
        self._block_by_digest: dict[bytes, int] = {}
        self._digest_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """Returns the number of blocks that no sequence uses, cached or not."""
        return len(self._empty) + len(self._evictable)

    def find(self, digest: bytes) -> int | None:
        """Returns the cached block that has this digest, if there is one."""
        return self._block_by_digest.get(digest)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Returns the `shared` blocks followed by `count` new ones, or None if too few are free."""
        revived = sum(block in self._evictable for block in shared)
        if count + revived > self.free:
            return None
        for block in shared:
            self._evictable.pop(block, None)
        blocks = [*shared, *(self._take_one() for _ in range(count))]
        self._ref_counts.update(blocks)
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        """Lets other sequences find a full block, unless another block has the same content."""
        if digest not in self._block_by_digest:
            self._block_by_digest[digest] = block
            self._digest_by_block[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        """Gives a sequence's blocks back. Published ones stay cached until their room is needed."""
        for block in reversed(blocks):  # So that a prefix's end is evicted before its start.
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._digest_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def forget_prefixes(self) -> None:
        """Empties the prefix cache. Sequences keep the blocks that they are using."""
        self._empty += self._evictable
        self._evictable.clear()
        self._block_by_digest.clear()
        self._digest_by_block.clear()

    def _take_one(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._evictable.popitem(last=False)
        digest = self._digest_by_block.pop(block)
        del self._block_by_digest[digest]
        return block
