"""Continuous batching: decides which tokens each step computes. It touches no tensors."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from omni_core.integrations.decoding.decoder import BLOCK, Piece
from omni_core.stages.text.blocks import Blocks, digest, root_digest
from omni_core.stages.text.engine import Deliver, NotReplayableError, Prompt
from omni_core.stages.text.sampler import Sampler

_OLDEST_SHARE = 0.25
"""The part of each step that the oldest unread prompt keeps, however many shorter ones arrive."""
_MAX_OVERTAKES = 16
"""How many may start ahead of a sequence that waits for blocks, before the rest wait with it."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_chunked_prefill: bool
    enable_prefix_caching: bool
    replayable: bool


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    prompt_length: int
    sampler: Sampler
    deliver: Deliver
    prompt: Prompt = field(default_factory=lambda: Prompt(tokens=()))
    mm_hashes: dict[int, bytes] = field(default_factory=dict)
    """By block: what tells it from another with the same tokens."""
    fed: Any = None
    """The input in place of its last token."""
    sits_out: bool = False
    hidden_delivered: int = 0
    ended: bool = False
    computed: int = 0
    cached: int = 0
    overtakes: int = 0
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.group = hash((self.prompt.cache_salt, *self.tokens))
        """The samples of one prompt are a group, even if a pipeline sends them one by one."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        """The tokens to compute before its next one is drawn. It is 1 while it decodes."""
        return len(self.tokens) - self.computed

    def digest(self, block: int) -> bytes:
        for index in range(len(self.digests), block + 1):
            before = self.digests[-1] if index else root_digest(self.prompt.cache_salt)
            tokens = self.tokens[index * BLOCK : (index + 1) * BLOCK]
            self.digests.append(digest(before, tokens, self.mm_hashes.get(index, b"")))
        return self.digests[block]


Batch = dict[Sequence, Piece]


class Scheduler:
    """Shares each step so that neither a long prompt nor many samples hold up a short request.

    Sequences start in the order of arrival. Among those that have started, shorter prompts are
    read first, and each group's first sample goes before any group's second. When blocks run out,
    the latest to start gives its own up.
    """

    def __init__(self, policy: Policy, blocks: int) -> None:
        self.policy, self.blocks = policy, Blocks(blocks)
        self.waiting: deque[Sequence] = deque()
        """Any thread may append to it."""
        self.running: list[Sequence] = []
        self.preemptions = 0

    def schedule(self) -> Batch:
        for sequence in [sequence for sequence in self.running if sequence.ended]:
            self._stop(sequence)
        preemptions = self.preemptions
        for sequence in self._decoding():
            if sequence.blocks:  # An earlier one may have taken them.
                self._make_room(sequence)
        may_admit = self.preemptions == preemptions
        if may_admit:
            self._admit()
        step_tokens = self.policy.max_num_batched_tokens
        prefill_tokens = max(step_tokens - len(self._decoding()), 1)
        batch: Batch = {}
        self._add_prefills(batch, prefill_tokens)
        # Those that waited for these prompts' blocks can share them in this same step.
        has_read_all = bool(batch) and all(piece.is_last for piece in batch.values())
        if may_admit and has_read_all and self._admit():
            self._add_prefills(batch, prefill_tokens - _token_count(batch))
        self._add_decodes(batch, step_tokens - min(_token_count(batch), prefill_tokens))
        return batch

    def discard(self, batch: Batch) -> None:
        """After a step that failed, and so never wrote the blocks that it published."""
        unwritten = {
            block for piece in batch.values() for block in piece.blocks[piece.position // BLOCK :]
        }
        for sequence in self.running[::-1]:
            if sequence not in batch and not unwritten.isdisjoint(sequence.blocks):
                self._stop(sequence)
                self.waiting.appendleft(sequence)
        self.blocks.forget_prefixes()

    def _decoding(self) -> list[Sequence]:
        return [s for s in self.running if s.remaining == 1 and not s.sits_out]

    def _admit(self) -> bool:
        """Starts each waiting sequence that has a place and blocks. True if any started."""
        most, started = self.policy.max_num_seqs, False
        groups, passed_over = {sequence.group for sequence in self.running}, set[int]()
        short_of_blocks: Sequence | None = None
        for sequence in list(self.waiting):
            if sequence.ended:
                self.waiting.remove(sequence)
                continue
            # A new group gets a place even when another's samples have them all, and then takes
            # turns with those. That takes more blocks, which is safe only if a loser can replay.
            is_owed = sequence.group not in groups and len(groups) < most and self.policy.replayable
            if sequence.group in passed_over or not (len(self.running) < most or is_owed):
                continue
            shared = self._cached_blocks(sequence)
            if self._will_be_shared(sequence, len(shared)):
                passed_over.add(sequence.group)
            elif self._start(sequence, shared):
                started = True
                groups.add(sequence.group)
                if short_of_blocks:
                    short_of_blocks.overtakes += 1
            else:
                passed_over.add(sequence.group)
                short_of_blocks = short_of_blocks or sequence
            if short_of_blocks and short_of_blocks.overtakes >= _MAX_OVERTAKES:
                break
        return started

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        shared = []
        for index in range(_shareable_blocks(sequence)):
            if (block := self.blocks.find(sequence.digest(index))) is None:
                break
            shared.append(block)
        return shared

    def _will_be_shared(self, sequence: Sequence, index: int) -> bool:
        """Whether another is about to compute this block of the sequence, so that it had better
        wait. It never waits for a much longer prompt that is itself behind others."""
        if not self.policy.enable_prefix_caching or index >= _shareable_blocks(sequence):
            return False
        start, unread = index * BLOCK, [s for s in self.running if s.remaining > 1]
        longest = len(sequence.tokens) - start + self.policy.max_num_batched_tokens
        return any(
            other.computed < start + BLOCK <= len(other.tokens)
            and (other is unread[0] or other.remaining <= longest)
            and other.digest(index) == sequence.digest(index)
            for other in unread
        )

    def _start(self, sequence: Sequence, shared: list[int]) -> bool:
        """False if there are too few blocks."""
        needed = math.ceil(len(sequence.tokens) / BLOCK) - len(shared)
        if (blocks := self.blocks.take(needed, shared)) is None:
            return False
        sequence.blocks, sequence.computed = blocks, len(shared) * BLOCK
        if not sequence.generated:
            sequence.cached = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _add_prefills(self, batch: Batch, budget: int) -> None:
        unread = [s for s in self.running if s.remaining > 1 and s not in batch]
        if not unread:
            return
        if not self.policy.enable_chunked_prefill:
            self._add_whole_prompts(batch, unread, budget)
            return
        oldest, reserved = unread[0], int(budget * _OLDEST_SHARE)
        for sequence in _by_turns(sorted(unread, key=lambda s: s.remaining)):
            if len(batch) >= self.policy.max_num_seqs:
                return
            if sequence is oldest and oldest.remaining > budget and _has_first_token(batch):
                # Somebody's first token waits for this step, so the step is kept short.
                if reserved:
                    batch[oldest] = self._advance(oldest, reserved)
                return
            if sequence is oldest:
                reserved = 0
            if budget > reserved:
                batch[sequence] = self._advance(sequence, budget - reserved)
                budget -= len(batch[sequence].tokens)

    def _add_whole_prompts(self, batch: Batch, unread: list[Sequence], budget: int) -> None:
        for sequence in unread:
            if batch and (sequence.remaining > budget or len(batch) >= self.policy.max_num_seqs):
                return
            budget -= sequence.remaining
            batch[sequence] = self._advance(sequence, sequence.remaining)

    def _add_decodes(self, batch: Batch, budget: int) -> None:
        decoding = [sequence for sequence in self._decoding() if sequence not in batch]
        room = min(budget, self.policy.max_num_seqs - len(batch))
        if len(decoding) > room:
            decoding = _by_turns(sorted(decoding, key=lambda s: s.generated))[:room]
        for sequence in decoding:
            batch[sequence] = self._advance(sequence, 1)

    def _make_room(self, sequence: Sequence) -> None:
        """Finds a block for its next token. It may have to give way itself."""
        while len(sequence.blocks) * BLOCK < len(sequence.tokens):
            if block := self.blocks.take(1):
                sequence.blocks += block
                continue
            latest = self.running[-1]
            self._stop(latest)
            self.preemptions += 1
            if (self.policy.replayable and not latest.prompt.is_fed) or not latest.generated:
                self.waiting.appendleft(latest)
            else:
                latest.ended = True
                latest.deliver(NotReplayableError())
            if latest is sequence:
                return

    def _advance(self, sequence: Sequence, budget: int) -> Piece:
        start, length = sequence.computed, len(sequence.tokens)
        sequence.computed = stop = min(length, start + budget)
        if self.policy.enable_prefix_caching:
            # Others in this same step may share them: a layer writes every key before it attends.
            known = min(stop, sequence.prompt_length) if sequence.prompt.is_fed else stop
            for index in range(start // BLOCK, known // BLOCK):
                self.blocks.publish(sequence.blocks[index], sequence.digest(index))
        return Piece(sequence.tokens[start:stop], start, sequence.blocks, stop == length)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.blocks.release(sequence.blocks)
        sequence.blocks = []


def _by_turns(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Each group's first sequence, then each group's second, and otherwise in the given order."""
    seen, turns = Counter[int](), {}
    for sequence in sequences:
        turns[sequence] = seen[sequence.group]
        seen[sequence.group] += 1
    return sorted(turns, key=turns.__getitem__)


def _shareable_blocks(sequence: Sequence) -> int:
    return (len(sequence.tokens) - 1) // BLOCK  # The last token must run, for its logits.


def _token_count(batch: Batch) -> int:
    return sum(len(piece.tokens) for piece in batch.values())


def _has_first_token(batch: Batch) -> bool:
    return any(piece.is_last for piece in batch.values())
