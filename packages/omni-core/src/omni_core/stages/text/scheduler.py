"""Continuous batching: decides which tokens each step computes. It touches no tensors."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from omni_core.integrations.decoder import BLOCK, Piece
from omni_core.stages.text.blocks import Blocks, digest
from omni_core.stages.text.engine import Deliver, NotReplayableError, Prompt
from omni_core.stages.text.sampler import Sampler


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
    salts: dict[int, bytes] = field(default_factory=dict)
    """By block: what tells it from another with the same tokens."""
    fed: Any = None
    """The input in place of its last token."""
    sits_out: bool = False
    hidden_delivered: int = 0
    ended: bool = False
    computed: int = 0
    cached: int = 0
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def digest(self, block: int) -> bytes:
        for own in range(len(self.digests), block + 1):
            before = self.digests[-1] if own else b""
            tokens = self.tokens[own * BLOCK : (own + 1) * BLOCK]
            self.digests.append(digest(before, tokens, self.salts.get(own, b"")))
        return self.digests[block]


class Scheduler:
    """First come, first served. When blocks run out, the latest to start gives its own up."""

    def __init__(self, policy: Policy, blocks: int) -> None:
        self.policy, self.blocks = policy, Blocks(blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def schedule(self) -> dict[Sequence, Piece]:
        for sequence in [own for own in self.running if own.ended]:
            self._stop(sequence)
        budget, preemptions = self.policy.max_num_batched_tokens, self.preemptions
        batch: dict[Sequence, Piece] = {}
        seen = 0
        while budget > 0:
            if seen == len(self.running) and (
                self.preemptions > preemptions or not self._admit(budget, alone=not batch)
            ):
                break
            sequence = self.running[seen]
            if sequence.sits_out:
                seen += 1
            elif self._make_room(sequence):
                seen += 1
                batch[sequence] = self._advance(sequence, budget)
                budget -= len(batch[sequence].tokens)
        return batch

    def _admit(self, budget: int, alone: bool) -> bool:
        while self.waiting and self.waiting[0].ended:
            self.waiting.popleft()
        if not self.waiting or len(self.running) >= self.policy.max_num_seqs:
            return False
        sequence, shared = self.waiting[0], list[int]()
        length = len(sequence.tokens)
        for index in range((length - 1) // BLOCK):  # The last token must run, for its logits.
            if (block := self.blocks.find(sequence.digest(index))) is None:
                break
            shared.append(block)
        known = len(shared) * BLOCK
        if length - known > budget and not (self.policy.enable_chunked_prefill or alone):
            return False
        if (blocks := self.blocks.take(math.ceil(length / BLOCK) - len(shared), shared)) is None:
            return False
        sequence.blocks, sequence.computed = blocks, known
        if not sequence.generated:
            sequence.cached = known
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """False if it had to give way itself."""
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
                return False
        return True

    def _advance(self, sequence: Sequence, budget: int) -> Piece:
        start, length = sequence.computed, len(sequence.tokens)
        stop = min(length, start + budget) if self.policy.enable_chunked_prefill else length
        sequence.computed = stop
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
