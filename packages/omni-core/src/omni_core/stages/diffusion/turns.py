"""Runs a request for many samples a batch at a time, so that other requests get their turns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from omni_core.api import Audio, Chunk, Notice, Picture, Progress, Request, Video

Emit = Callable[[Chunk], None]


def run_in_turns(
    request: Request, size: int, run_turn: Callable[[Request, Emit], None], emit: Emit
) -> None:
    """Calls `run_turn` for every `size` samples, and emits their chunks as those of one request."""
    firsts = range(0, request.n, size)
    if len(firsts) == 1:
        run_turn(request, emit)
        return
    notices: set[Notice] = set()
    steps_of_a_turn = 0

    def relay(turn: int, chunk: Chunk) -> None:
        nonlocal steps_of_a_turn
        if isinstance(chunk, Progress) and chunk.total:
            # Turns may differ in their steps, but the request's total must stay the same.
            steps_of_a_turn = steps_of_a_turn or chunk.total
            step = turn * steps_of_a_turn + chunk.step * steps_of_a_turn // chunk.total
            chunk = replace(chunk, step=step, total=len(firsts) * steps_of_a_turn)
        elif isinstance(chunk, Picture | Video | Audio):
            chunk = replace(chunk, sample=firsts[turn] + chunk.sample)
        elif isinstance(chunk, Notice):
            if chunk in notices:
                return
            notices.add(chunk)
        emit(chunk)

    for turn, first in enumerate(firsts):
        part = replace(request, seed=request.seed + first, n=min(size, request.n - first))
        run_turn(part, partial(relay, turn))
