"""Hands one rank's result, or its failure, to the rest of its team."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni_core.mesh.rank_group import RankGroup
from omni_core.plugin.errors import InputError, OmniError, summarize

# An error's class decides whether the request or the stage is blamed. The first that fits is sent.
_ERRORS: tuple[type[Exception], ...] = (
    InputError,
    OmniError,
    torch.OutOfMemoryError,
    MemoryError,
    OSError,
    ValueError,
    TypeError,
    IndexError,
    getattr(torch, "AcceleratorError", RuntimeError),
    RuntimeError,
)


class Failure(NamedTuple):
    """An error, in a form that can be sent to other ranks."""

    kind: int
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
        return cls(_ERRORS.index(kind), str(error) if type(error) is kind else summarize(error))

    def error(self) -> Exception:
        return _ERRORS[self.kind](self.message)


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


def exchanged(team: RankGroup, own: Any, device: torch.device) -> Iterator[Any]:
    """Each member's outcome: tensors of any shapes, nested in any way. Each is sent as it is read,
    so all members must read as many. If one is an error, all raise."""
    form = tree_map_only(Tensor, lambda x: _Blank(x.shape, x.dtype), own)
    forms = team.each(Failure.of(own) if isinstance(own, Exception) else form)
    if isinstance(own, Exception):
        raise own
    for form in forms:
        if isinstance(form, Failure):
            raise form.error()

    def passed(x: Tensor | _Blank, source: int) -> Tensor:
        if isinstance(x, _Blank):
            x = torch.empty(x.shape, dtype=x.dtype, device=device)
        return team.broadcast(x.contiguous(), source)

    for source, form in enumerate(forms):
        outcome = own if source == team.rank else form
        yield tree_map_only((Tensor, _Blank), partial(passed, source=source), outcome)


def dealt(
    team: RankGroup, jobs: Sequence[Callable[[], Tensor]], device: torch.device
) -> Iterator[Tensor]:
    """Every job's result, in order. Each member runs one job of each round."""
    if team.size == 1:
        yield from (job() for job in jobs)
        return
    for first in range(0, len(jobs), team.size):
        turn = jobs[first : first + team.size]
        own = attempt(turn[team.rank]) if team.rank < len(turn) else None
        yield from (result for result in exchanged(team, own, device) if result is not None)
