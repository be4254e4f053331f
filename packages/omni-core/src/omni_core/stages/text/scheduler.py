"""Decides which tokens each step of continuous batching computes. It touches no tensors."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.stages.text.blocks import BlockPool, block_digest, root_digest
from omni_core.stages.text.engine import Deliver, NotReplayableError, Prompt
from omni_core.stages.text.sampler import Sampler

_OLDEST_SHARE = 0.25
"""The share of each step that the oldest prefill keeps, however many shorter prompts arrive."""
_MAX_OVERTAKES = 16
"""How many may start ahead of a sequence that waits for blocks, before the rest wait with it."""


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """A SchedulerConfig holds the deploy keys that decide how steps are filled."""

    max_num_seqs: int
    max_num_batched_tokens: int
    enable_chunked_prefill: bool
    enable_prefix_caching: bool
    replayable: bool


@dataclass(eq=False)
class Sequence:
    """A Sequence is one sample in the engine: its tokens so far, and its part of the KV cache."""

    tokens: list[int]
    """The prompt, followed by the tokens that have been generated."""
    prompt_length: int
    sampler: Sampler
    deliver: Deliver
    prompt: Prompt = field(default_factory=lambda: Prompt(tokens=()))
    mm_hashes: dict[int, bytes] = field(default_factory=dict)
    """By block, a digest of the inputs that tell it from another block with the same tokens."""
    fed_embedding: Any = None
    """The input that its caller has given in place of its last token's embedding."""
    awaits_input: bool = False
    """Whether it skips steps until its caller feeds it that input."""
    hidden_delivered: int = 0
    """How many positions' hidden states its caller has been sent."""
    ended: bool = False
    """Whether it has finished, failed or been aborted. The next step releases its blocks."""
    computed: int = 0
    """How many of its tokens are in the KV cache, counting those of the current step."""
    cached: int = 0
    """How many of its prompt's tokens came from the prefix cache."""
    overtakes: int = 0
    """How many sequences have started ahead of it while it waited for blocks."""
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """The prefix cache's keys for its first blocks, each of which depends on the one before."""

    def __post_init__(self) -> None:
        self.group = hash((self.prompt.cache_salt, *self.tokens))
        """The samples of one prompt are a group, even if a pipeline sends them one by one."""

    @property
    def generated(self) -> int:
        """Returns the number of tokens that follow the prompt."""
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        """Returns how many tokens to compute before the next is drawn. It is 1 while decoding."""
        return len(self.tokens) - self.computed


StepBatch = dict[Sequence, SequenceChunk]
"""The sequences in one step, each with the run of its tokens that the step computes."""


class Scheduler:
    """Shares each step so that neither a long prompt nor many samples hold up a short request.

    Sequences start in the order of arrival. Among those that have started, shorter prompts are
    prefilled first, and each group's first sample goes before any group's second. When blocks run
    out, the sequence that started last is preempted.
    """

    def __init__(self, config: SchedulerConfig, blocks: int, block_tokens: int) -> None:
        self.config = config
        self.block_tokens = block_tokens
        self.blocks = BlockPool(blocks)
        self.waiting: deque[Sequence] = deque()
        """The sequences that have no blocks yet. Any thread may append to it."""
        self.running: list[Sequence] = []
        """The sequences that have blocks, in the order in which they started."""
        self.preemptions = 0

    def schedule(self) -> StepBatch:
        """Returns the next step's work, which from now on counts as computed."""
        for sequence in [sequence for sequence in self.running if sequence.ended]:
            self._release(sequence)
        earlier_preemptions = self.preemptions
        for sequence in self._decoding():
            if sequence.blocks:  # An earlier one may have preempted it.
                self._make_room(sequence)
        may_admit = self.preemptions == earlier_preemptions  # Otherwise blocks are already short.
        if may_admit:
            self._admit()

        step_budget = self.config.max_num_batched_tokens
        prefill_budget = max(step_budget - len(self._decoding()), 1)
        batch: StepBatch = {}
        self._add_prefills(batch, prefill_budget)
        # Those that waited for these prompts' blocks can share them in this same step.
        prefills_finish = bool(batch) and all(piece.is_last for piece in batch.values())
        if may_admit and prefills_finish and self._admit():
            self._add_prefills(batch, prefill_budget - _token_count(batch))
        self._add_decodes(batch, step_budget - min(_token_count(batch), prefill_budget))
        return batch

    def discard(self, batch: StepBatch) -> None:
        """Recovers from a step that failed, and so never wrote the blocks that it published."""
        unwritten: set[int] = set()
        for piece in batch.values():
            unwritten.update(piece.blocks[piece.position // self.block_tokens :])
        for sequence in self.running[::-1]:
            if sequence not in batch and not unwritten.isdisjoint(sequence.blocks):
                self._release(sequence)
                self.waiting.appendleft(sequence)
        self.blocks.forget_prefixes()

    def _decoding(self) -> list[Sequence]:
        return [
            sequence
            for sequence in self.running
            if sequence.remaining == 1 and not sequence.awaits_input
        ]

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.remaining > 1]

    def _admit(self) -> bool:
        """Starts each waiting sequence that has a slot and blocks. Returns whether any started."""
        slots = self.config.max_num_seqs
        any_started = False
        running_groups = {sequence.group for sequence in self.running}
        deferred_groups: set[int] = set()  # When one sample must wait, its group's later ones do.
        first_without_blocks: Sequence | None = None
        for sequence in list(self.waiting):
            if sequence.ended:
                self.waiting.remove(sequence)
                continue
            if sequence.group in deferred_groups:
                continue
            if len(self.running) >= slots:
                # A new group gets a slot even when another's samples have them all, and then takes
                # turns with those. That takes more blocks, so a preempted one must be replayable.
                is_new_group = sequence.group not in running_groups
                if not (is_new_group and len(running_groups) < slots and self.config.replayable):
                    continue
            shared = self._cached_blocks(sequence)
            if self._is_about_to_be_cached(sequence, len(shared)):
                deferred_groups.add(sequence.group)
            elif self._start(sequence, shared):
                any_started = True
                running_groups.add(sequence.group)
                if first_without_blocks:
                    first_without_blocks.overtakes += 1
            else:
                deferred_groups.add(sequence.group)
                first_without_blocks = first_without_blocks or sequence
            if first_without_blocks and first_without_blocks.overtakes >= _MAX_OVERTAKES:
                break
        return any_started

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """Returns the blocks of the longest prefix of the sequence that is in the cache."""
        shared = []
        for index in range(self._shareable_blocks(sequence)):
            block = self.blocks.find(self._digest(sequence, index))
            if block is None:
                break
            shared.append(block)
        return shared

    def _shareable_blocks(self, sequence: Sequence) -> int:
        return (len(sequence.tokens) - 1) // self.block_tokens  # The last token runs, for logits.

    def _digest(self, sequence: Sequence, block_index: int) -> bytes:
        """Returns the prefix cache's key for one of a sequence's full blocks."""
        digests = sequence.digests
        for index in range(len(digests), block_index + 1):
            previous = digests[-1] if index else root_digest(sequence.prompt.cache_salt)
            tokens = sequence.tokens[index * self.block_tokens : (index + 1) * self.block_tokens]
            digests.append(block_digest(previous, tokens, sequence.mm_hashes.get(index, b"")))
        return digests[block_index]

    def _is_about_to_be_cached(self, sequence: Sequence, block_index: int) -> bool:
        """Returns whether another sequence will soon compute this block, so that waiting pays.

        A sequence never waits for a much longer prompt that is itself behind others.
        """
        if not self.config.enable_prefix_caching or block_index >= self._shareable_blocks(sequence):
            return False
        start = block_index * self.block_tokens
        wanted = self._digest(sequence, block_index)
        prefilling = self._prefilling()
        longest_wait = len(sequence.tokens) - start + self.config.max_num_batched_tokens
        for other in prefilling:
            will_compute_it = other.computed < start + self.block_tokens <= len(other.tokens)
            is_soon = other is prefilling[0] or other.remaining <= longest_wait
            if will_compute_it and is_soon and self._digest(other, block_index) == wanted:
                return True
        return False

    def _start(self, sequence: Sequence, shared: list[int]) -> bool:
        """Gives a waiting sequence its blocks. Returns False if too few are free."""
        needed = math.ceil(len(sequence.tokens) / self.block_tokens) - len(shared)
        blocks = self.blocks.take(needed, shared)
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.computed = len(shared) * self.block_tokens
        if not sequence.generated:
            sequence.cached = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _add_prefills(self, batch: StepBatch, budget: int) -> None:
        prefilling = [sequence for sequence in self._prefilling() if sequence not in batch]
        if not prefilling:
            return
        if self.config.enable_chunked_prefill:
            self._add_prompt_chunks(batch, prefilling, budget)
        else:
            self._add_whole_prompts(batch, prefilling, budget)

    def _add_prompt_chunks(self, batch: StepBatch, prefilling: list[Sequence], budget: int) -> None:
        """Adds the shortest prompts first, while reserving part of the budget for the oldest."""
        oldest = prefilling[0]
        reserved = int(budget * _OLDEST_SHARE)
        shortest_first = sorted(prefilling, key=lambda sequence: sequence.remaining)
        for sequence in _interleave_groups(shortest_first):
            if len(batch) >= self.config.max_num_seqs:
                return
            if sequence is oldest and oldest.remaining > budget and _finishes_a_prefill(batch):
                # Somebody's first token waits for this step, so the step is kept short.
                if reserved:
                    batch[oldest] = self._advance(oldest, reserved)
                return
            if sequence is oldest:
                reserved = 0
            if budget > reserved:
                batch[sequence] = self._advance(sequence, budget - reserved)
                budget -= len(batch[sequence].tokens)

    def _add_whole_prompts(self, batch: StepBatch, prefilling: list[Sequence], budget: int) -> None:
        """Adds prompts in their order of arrival. The step's first may exceed the budget."""
        for sequence in prefilling:
            if batch and (sequence.remaining > budget or len(batch) >= self.config.max_num_seqs):
                return
            budget -= sequence.remaining
            batch[sequence] = self._advance(sequence, sequence.remaining)

    def _add_decodes(self, batch: StepBatch, budget: int) -> None:
        decoding = [sequence for sequence in self._decoding() if sequence not in batch]
        room = min(budget, self.config.max_num_seqs - len(batch))
        if len(decoding) > room:
            decoding.sort(key=lambda sequence: sequence.generated)
            decoding = _interleave_groups(decoding)[:room]
        for sequence in decoding:
            batch[sequence] = self._advance(sequence, 1)

    def _make_room(self, sequence: Sequence) -> None:
        """Finds a block for a sequence's next token. The sequence itself may be preempted."""
        while len(sequence.blocks) * self.block_tokens < len(sequence.tokens):
            new_blocks = self.blocks.take(1)
            if new_blocks:
                sequence.blocks += new_blocks
                continue
            newest = self.running[-1]
            self._preempt(newest)
            if newest is sequence:
                return

    def _preempt(self, sequence: Sequence) -> None:
        """Takes a sequence's blocks away. It waits to be replayed, or fails if it cannot be."""
        self._release(sequence)
        self.preemptions += 1
        can_replay = self.config.replayable and not sequence.prompt.is_fed
        if can_replay or not sequence.generated:
            self.waiting.appendleft(sequence)
        else:
            sequence.ended = True
            sequence.deliver(NotReplayableError())

    def _advance(self, sequence: Sequence, budget: int) -> SequenceChunk:
        """Counts up to `budget` more of a sequence's tokens as computed, and returns them."""
        start = sequence.computed
        length = len(sequence.tokens)
        stop = min(length, start + budget)
        sequence.computed = stop
        if self.config.enable_prefix_caching:
            # Fed inputs are in no digest, so only the prompt's blocks can be shared.
            shareable = min(stop, sequence.prompt_length) if sequence.prompt.is_fed else stop
            # Others in this same step may share them: a layer writes every key before it attends.
            for index in range(start // self.block_tokens, shareable // self.block_tokens):
                self.blocks.publish(sequence.blocks[index], self._digest(sequence, index))
        return SequenceChunk(sequence.tokens[start:stop], start, sequence.blocks, stop == length)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.blocks.release(sequence.blocks)
        sequence.blocks = []


def _interleave_groups(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Returns each group's first sequence, then each group's second, otherwise in this order."""
    group_sizes: Counter[int] = Counter()
    rank_in_group = {}
    for sequence in sequences:
        rank_in_group[sequence] = group_sizes[sequence.group]
        group_sizes[sequence.group] += 1
    return sorted(rank_in_group, key=rank_in_group.__getitem__)


def _token_count(batch: StepBatch) -> int:
    return sum(len(piece.tokens) for piece in batch.values())


def _finishes_a_prefill(batch: StepBatch) -> bool:
    return any(piece.is_last for piece in batch.values())
