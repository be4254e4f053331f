"""Decides whose turn it is on the unpaged engine, which runs one sequence at a time."""

from collections import deque
from contextvars import Context
from dataclasses import dataclass

from omni_core.internals.generation import Generation
from omni_core.stages.text.engine import Deliver, NotReplayableError, Prompt
from omni_core.stages.text.sampler import Sampler


@dataclass(eq=False)
class UnpagedSequence:
    """An UnpagedSequence is one sample in the unpaged engine, with a cache of its own."""

    prompt: Prompt
    tokens: list[int]
    """The prompt, followed by the tokens that have been generated."""
    sampler: Sampler
    deliver: Deliver
    context: Context
    """The context variables of the thread that started it."""
    cache_bytes: int
    """The size of its cache: an estimate at first, and later the most that has been measured."""
    generation: Generation | None = None
    computed: int = 0
    """How many of its tokens are in its cache."""
    last_turn: int = 0
    ended: bool = False

    def __post_init__(self) -> None:
        self.group = hash((self.prompt.cache_salt, *self.prompt.tokens))
        """The samples of one prompt are a group, even if a pipeline sends them one by one."""

    @property
    def generated(self) -> int:
        """Returns the number of tokens that follow the prompt."""
        return len(self.tokens) - len(self.prompt.tokens)


class Turns:
    """Turns go round the prompts, and each prompt's turns go round its samples.

    Sequences start in the order of arrival. When their caches outgrow the memory, the one that
    started last is preempted.
    """

    def __init__(self, max_num_seqs: int, cache_bytes: int, replayable: bool) -> None:
        self.max_num_seqs = max_num_seqs
        self.cache_bytes = cache_bytes
        self.replayable = replayable
        self.waiting: deque[UnpagedSequence] = deque()
        """The sequences that have no cache. Any thread may append to it."""
        self.running: list[UnpagedSequence] = []
        self.preemptions = 0
        self._turn = 0

    def next(self) -> UnpagedSequence | None:
        """Returns the sequence that runs next, if there is any."""
        self.drop_ended()
        while len(self.running) > 1 and self._free_bytes() < 0:
            self._preempt(self.running[-1])
        self._admit()
        last_turns: dict[int, int] = {}
        for sequence in self.running:
            last_turns[sequence.group] = max(last_turns.get(sequence.group, 0), sequence.last_turn)
        if not last_turns:
            return None
        chosen = min(self.running, key=lambda each: (last_turns[each.group], each.last_turn))
        self._turn += 1
        chosen.last_turn = self._turn
        return chosen

    def drop_ended(self) -> None:
        """Frees the caches of the sequences that have finished, failed or been aborted."""
        for sequence in [sequence for sequence in self.running if sequence.ended]:
            self._release(sequence)

    def _free_bytes(self) -> int:
        return self.cache_bytes - sum(sequence.cache_bytes for sequence in self.running)

    def _admit(self) -> None:
        groups = {sequence.group for sequence in self.running}
        for sequence in list(self.waiting):
            if sequence.ended:
                self.waiting.remove(sequence)
                continue
            # A new prompt gets a slot even when another's samples have them all.
            is_new_group = sequence.group not in groups and len(groups) < self.max_num_seqs
            if len(self.running) >= self.max_num_seqs and not is_new_group:
                continue
            if self.running and sequence.cache_bytes > self._free_bytes():
                return  # If smaller ones went first, it might wait for ever.
            self.waiting.remove(sequence)
            self.running.append(sequence)
            groups.add(sequence.group)

    def _preempt(self, sequence: UnpagedSequence) -> None:
        self._release(sequence)
        self.preemptions += 1
        if self.replayable or not sequence.generated:
            self.waiting.appendleft(sequence)
        else:
            sequence.ended = True
            sequence.deliver(NotReplayableError())

    def _release(self, sequence: UnpagedSequence) -> None:
        self.running.remove(sequence)
        sequence.generation = None
        sequence.computed = 0
