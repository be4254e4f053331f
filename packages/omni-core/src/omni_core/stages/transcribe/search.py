"""Searches for one window's tokens: greedily, with beams, or by sampling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from omni_core.integrations.decoding.steps import SequenceChunk


class TokenCandidate(NamedTuple):
    """A TokenCandidate is a token that may come next."""

    token: int
    log_probability: float


class Hypothesis(NamedTuple):
    """A Hypothesis is one possible text for a window, or the start of one."""

    tokens: tuple[int, ...] = ()
    log_probabilities: tuple[float, ...] = ()
    """One for each token, and then one for the end of the text, if that has come."""
    queries: tuple[Tensor, ...] = ()
    """The alignment heads' queries at each of those choices."""
    total: float = 0.0
    blocks: tuple[int, ...] = ()
    """Its blocks in the KV cache, of which it may share all but the last."""

    @property
    def has_ended(self) -> bool:
        """Whether the model ended it. Otherwise it goes on, or has run out of room."""
        return len(self.log_probabilities) > len(self.tokens)

    @property
    def mean_log_probability(self) -> float:
        return self.total / len(self.log_probabilities)


class Search:
    """A Search is Whisper's beam search. With one beam it takes the first candidate each time."""

    def __init__(
        self,
        prefix: Sequence[int],
        beam_size: int,
        end_tokens: frozenset[int],
        positions: int,
        blocks: Sequence[int],
        block_tokens: int,
    ) -> None:
        """The prefix and the text have `positions` between them. `blocks` hold every beam's."""
        self._prefix = prefix
        self._beam_size = beam_size
        self._end_tokens = end_tokens
        self._room = positions - len(prefix)
        self._blocks = blocks
        self._block_tokens = block_tokens
        self.beams = [Hypothesis(blocks=tuple(blocks[: math.ceil(len(prefix) / block_tokens)]))]
        """The hypotheses that go on. There are none once the search is over."""
        self._finished: list[Hypothesis] = []

    @property
    def candidates_needed(self) -> int:
        """How many tokens each beam must offer, so that enough go on if one of them ends it."""
        return 1 if self._beam_size == 1 else self._beam_size + 1

    def pieces(self) -> list[SequenceChunk]:
        """Returns what the next step computes, for each beam."""
        if not self.beams[0].tokens:
            return [SequenceChunk(self._prefix, 0, self.beams[0].blocks, is_last=True)]
        position = len(self._prefix) + len(self.beams[0].tokens) - 1
        return [
            SequenceChunk(beam.tokens[-1:], position, beam.blocks, is_last=True)
            for beam in self.beams
        ]

    def advance(
        self, candidates: Sequence[Sequence[TokenCandidate]], queries: Sequence[Tensor]
    ) -> list[tuple[int, int]]:
        """Takes each beam's results of a step. Returns the blocks to copy before the next one."""
        ranked = [
            (beam.total + candidate.log_probability, index, candidate)
            for index, beam in enumerate(self.beams)
            for candidate in candidates[index]
        ]
        ranked.sort(key=lambda entry: -entry[0])
        beams = []
        for total, index, (token, log_probability) in ranked:
            parent = self.beams[index]
            child = parent._replace(
                log_probabilities=(*parent.log_probabilities, log_probability),
                queries=(*parent.queries, queries[index]),
                total=total,
            )
            if token in self._end_tokens:
                self._finished.append(child)
            else:
                beams.append(child._replace(tokens=(*parent.tokens, token)))
            if self._beam_size in (len(beams), len(self._finished)):
                break
        self.beams = []
        if len(self._finished) == self._beam_size or not beams:
            return []
        if len(beams[0].tokens) == self._room:
            self._finished = self._finished or beams
            return []
        return self._give_blocks(beams)

    def best(self) -> Hypothesis:
        """Returns the result, once the search is over."""
        return max(self._finished, key=lambda hypothesis: hypothesis.mean_log_probability)

    def _give_blocks(self, beams: list[Hypothesis]) -> list[tuple[int, int]]:
        """Gives each beam a last block of its own, in which to write its new token."""
        used = {block for beam in beams for block in beam.blocks}
        free = (block for block in self._blocks if block not in used)
        position = len(self._prefix) + len(beams[0].tokens) - 1
        taken = set()
        copies = []
        for beam in beams:
            blocks = beam.blocks
            if position % self._block_tokens == 0:
                blocks = (*blocks, next(free))
            elif blocks[-1] in taken:
                copies.append((blocks[-1], next(free)))
                blocks = (*blocks[:-1], copies[-1][1])
            taken.add(blocks[-1])
            self.beams.append(beam._replace(blocks=blocks))
        return copies
