"""Groups a transcript's words into cues, and decides how long each is shown.

Every way to cut the words has a cost, for its breaks and for the cues that it makes. Dynamic
programming finds the cheapest, as it does when a paragraph is set in lines.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from omni_core.api import Segment
from omni_core.media.phrasing import (
    LINE_WIDTH,
    LONG_PAUSE_SECONDS,
    Boundary,
    Piece,
    has_words,
    pieces_of,
    width_of,
)

MAX_SECONDS = 7.0

_MIN_SECONDS = 1.0
_READ_CHARACTERS_A_SECOND = 17
_LINGER_SECONDS = 0.3
"""A cue stays this long after its last word."""
_GAP_SECONDS = 0.08
"""Two frames with no cue let the eye notice that the text has changed."""
_FLICKER_SECONDS = 0.5
"""A gap that is shorter than this is closed."""
_FRAME_MILLISECONDS = 40

_BREATH_SECONDS = 0.3
"""A longer gap between words counts as a pause."""
_ORPHAN_WIDTH = 14

# Costs, on the scale of `Boundary`.
_CUE_COST = 4
_ORPHAN_COST = 12
_UNEVEN_LINES_COST = 9
_SENTENCE_END_IN_LINE_COST = 4
_PART_OF_SECOND_CLAUSE_COST = 10
_PART_OF_SECOND_SENTENCE_COST = 16
_PAUSE_COST_A_SECOND = 20
_TOO_BRIEF_COST_A_SECOND = 30


class Cue(NamedTuple):
    """A Cue is one subtitle: a line or two, with the milliseconds at which they come and go."""

    start: int
    end: int
    lines: tuple[str, ...]


class _Layout(NamedTuple):
    """The pieces from `first` up to `stop` as one cue."""

    first: int
    second_line: int
    """The piece that starts the second line, or `stop` if there is only one."""
    stop: int
    cost: float


def cues_of(segments: Iterable[Segment]) -> list[Cue]:
    """Returns the cues for a transcript. Each starts with its first word, and none overlap."""
    pieces = pieces_of(segments)
    spoken = []
    for layout in _Typesetter(pieces).cheapest_layouts():
        rows = pieces[layout.first : layout.second_line], pieces[layout.second_line : layout.stop]
        lines = tuple("".join(piece.text for piece in row).strip() for row in rows if row)
        if has_words("".join(lines)):
            spoken.append((pieces[layout.first].start, pieces[layout.stop - 1].end, lines))
    starts = [start for start, _, _ in spoken] + [math.inf]
    cues: list[Cue] = []
    for (start, end, lines), next_start in zip(spoken, starts[1:], strict=True):
        shown_until = _end_of_showing(start, end, lines, next_start)
        # Words that were given the same time still get a frame each.
        start_time = max(round(start * 1000), cues[-1].end if cues else 0)
        end_time = max(round(shown_until * 1000), start_time + _FRAME_MILLISECONDS)
        cues.append(Cue(start_time, end_time, lines))
    return cues


def _end_of_showing(start: float, end: float, lines: Sequence[str], next_start: float) -> float:
    """Returns when a cue goes, given when its words start and end."""
    if next_start == math.inf:  # The recording may end with the last word.
        return min(end, start + MAX_SECONDS)
    reading_seconds = width_of("".join(lines)) / _READ_CHARACTERS_A_SECOND
    shown_until = max(end + _LINGER_SECONDS, start + max(reading_seconds, _MIN_SECONDS))
    if next_start - shown_until < _FLICKER_SECONDS:
        shown_until = next_start - _GAP_SECONDS
    return min(shown_until, start + MAX_SECONDS)


class _Typesetter:
    """Finds the best way to set pieces in cues. A position is the place before that piece."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        gaps = (later.start - earlier.end for earlier, later in pairwise(pieces))
        # Each list is by position.
        self._gaps = [math.inf, *gaps, math.inf]
        self._boundaries = [Boundary.SENTENCE, *(piece.boundary for piece in pieces)]
        self._break_costs = list(map(_break_cost, self._boundaries, self._gaps))
        self._line_ends = [0, *accumulate(width_of(piece.text) for piece in pieces)]
        self._line_starts = [
            offset + piece.text.startswith(" ")
            for offset, piece in zip(self._line_ends, pieces, strict=False)
        ]

    def cheapest_layouts(self) -> list[_Layout]:
        """Returns the cues that hold all the pieces at the least cost."""
        # By position, the cheapest way to set all the pieces before it: its cost and its last cue.
        costs = [0.0]
        last_cues: dict[int, _Layout] = {}
        for stop in range(1, len(self._pieces) + 1):
            best = min(self._cues_ending_at(stop), key=lambda cue: costs[cue.first] + cue.cost)
            costs.append(costs[best.first] + best.cost)
            last_cues[stop] = best
        layouts = []
        position = len(self._pieces)
        while position:
            layouts.append(last_cues[position])
            position = last_cues[position].first
        return layouts[::-1]

    def _cues_ending_at(self, stop: int) -> Iterator[_Layout]:
        """Yields every cue that may end at a position, from the shortest, which is one piece."""
        pause_cost = 0.0
        for first in reversed(range(stop)):
            if first < stop - 1:
                gap = self._gaps[first + 1]
                seconds = self._pieces[stop - 1].end - self._pieces[first].start
                if gap >= LONG_PAUSE_SECONDS or seconds > MAX_SECONDS:
                    return
                pause_cost += _PAUSE_COST_A_SECOND * max(gap - _BREATH_SECONDS, 0)
            line_break = self._best_line_break(first, stop)
            if line_break is None:
                return
            line_cost, second_line = line_break
            cost = pause_cost + line_cost + self._cue_cost(first, second_line, stop)
            yield _Layout(first, second_line, stop, cost)

    def _best_line_break(self, first: int, stop: int) -> tuple[float, int] | None:
        """Returns the cost and the position of a cue's line break, or None if nothing fits."""
        if self._width(first, stop) <= LINE_WIDTH:
            return 0, stop
        choices = []
        # Only the positions between these two leave both lines short enough.
        earliest = bisect_left(self._line_starts, self._line_ends[stop] - LINE_WIDTH, first, stop)
        latest = bisect_right(self._line_ends, self._line_starts[first] + LINE_WIDTH, first, stop)
        for position in range(earliest, latest):
            upper, lower = self._width(first, position), self._width(position, stop)
            cost = self._break_costs[position]
            cost += _UNEVEN_LINES_COST * abs(upper - lower) / LINE_WIDTH
            if position in (first + 1, stop - 1) and min(upper, lower) < _ORPHAN_WIDTH:
                cost += _ORPHAN_COST
            choices.append((cost, position))
        return min(choices, default=None)

    def _cue_cost(self, first: int, second_line: int, stop: int) -> float:
        # A break between cues is felt more than one between lines.
        cost = _CUE_COST + 3 * self._break_costs[stop]
        edges = self._boundaries[first], self._boundaries[stop]
        cut_sentences = len(edges) - edges.count(Boundary.SENTENCE)
        if cut_sentences and self._width(first, stop) < _ORPHAN_WIDTH:
            cost += _ORPHAN_COST
        inside = self._boundaries[first + 1 : stop]
        if self._boundaries[stop] > Boundary.CLAUSE and Boundary.CLAUSE in inside:
            cost += _PART_OF_SECOND_CLAUSE_COST
        sentence_ends = inside.count(Boundary.SENTENCE)
        cost += _PART_OF_SECOND_SENTENCE_COST * cut_sentences * sentence_ends
        if second_line < stop and self._boundaries[second_line] == Boundary.SENTENCE:
            sentence_ends -= 1
        cost += _SENTENCE_END_IN_LINE_COST * sentence_ends
        room = self._pieces[stop - 1].end + self._gaps[stop] - self._pieces[first].start
        return cost + _TOO_BRIEF_COST_A_SECOND * max(_MIN_SECONDS - room, 0)

    def _width(self, first: int, stop: int) -> int:
        return self._line_ends[stop] - self._line_starts[first]


def _break_cost(boundary: Boundary, gap: float) -> float:
    """A pause makes any place a better one for a break."""
    return boundary / (1 + 4 * max(gap - _BREATH_SECONDS, 0))
