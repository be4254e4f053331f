"""Hands one rank's result, or its failure, to the rest of its team."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni_core.plugin.errors import InputError, summarize
from omni_core.ranks.team import Team

# They decide whether the request or the stage is blamed.
_KEPT = (InputError, MemoryError, torch.OutOfMemoryError)


@dataclass(frozen=True)
class _Blank:
    shape: torch.Size
    dtype: torch.dtype


def attempt(work: Callable[[], Any]) -> Any:
    """Its result or its error. Raising at once would leave the others waiting."""
    try:
        return work()
    except Exception as error:
        return error


def exchanged(team: Team, own: Any, device: torch.device) -> Iterator[Any]:
    """Each member's outcome: tensors of any shapes, nested in any way. Each is sent as it is read,
    so all members must read as many. If one is an error, all raise."""
    form = tree_map_only(Tensor, lambda x: _Blank(x.shape, x.dtype), own)
    if isinstance(own, Exception):
        form = next((kind for kind in _KEPT if isinstance(own, kind)), RuntimeError)(summarize(own))
    forms = team.each(form)
    for outcome in (own, *forms):
        if isinstance(outcome, Exception):
            raise outcome

    def passed(x: Tensor | _Blank, source: int) -> Tensor:
        if isinstance(x, _Blank):
            x = torch.empty(x.shape, dtype=x.dtype, device=device)
        return team.broadcast(x.contiguous(), source)

    for source, form in enumerate(forms):
        outcome = own if source == team.rank else form
        yield tree_map_only((Tensor, _Blank), partial(passed, source=source), outcome)


def dealt(
    team: Team, jobs: Sequence[Callable[[], Tensor]], device: torch.device
) -> Iterator[Tensor]:
    """Every job's result, in order. Each member runs one job of each round."""
    if team.size == 1:
        yield from (job() for job in jobs)
        return
    for first in range(0, len(jobs), team.size):
        turn = jobs[first : first + team.size]
        own = attempt(turn[team.rank]) if team.rank < len(turn) else None
        yield from (result for result in exchanged(team, own, device) if result is not None)
