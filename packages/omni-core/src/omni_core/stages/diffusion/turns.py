"""Runs a request for many samples a batch at a time, so that other requests get their turns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from omni_core.api import Audio, Chunk, Notice, Picture, Preview, Progress, Request, Video

Emit = Callable[[Chunk], None]


def run_in_turns(
    request: Request, turn_size: int, run_turn: Callable[[Request, Emit], None], emit: Emit
) -> None:
    """Calls `run_turn` for every `turn_size` samples, and emits their chunks as one request's."""
    first_samples = range(0, request.n, turn_size)
    if len(first_samples) == 1:
        run_turn(request, emit)
        return
    sent_notices: set[Notice] = set()
    steps_per_turn = 0

    def relay(turn: int, chunk: Chunk) -> None:
        nonlocal steps_per_turn
        if isinstance(chunk, Progress) and chunk.total:
            # Turns may differ in their steps, but the request's total must stay the same.
            steps_per_turn = steps_per_turn or chunk.total
            step = turn * steps_per_turn + chunk.step * steps_per_turn // chunk.total
            chunk = replace(chunk, step=step, total=len(first_samples) * steps_per_turn)
        elif isinstance(chunk, Picture | Preview | Video | Audio):
            chunk = replace(chunk, sample=first_samples[turn] + chunk.sample)
        elif isinstance(chunk, Notice):
            if chunk in sent_notices:
                return
            sent_notices.add(chunk)
        emit(chunk)

    for turn, first in enumerate(first_samples):
        samples = min(turn_size, request.n - first)
        turn_request = replace(request, seed=request.seed + first, n=samples)
        run_turn(turn_request, partial(relay, turn))
