"""Hands one rank's result, or its failure, to the rest of its group."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from omni_core.internals.torch_pytree import tree_map_only
from omni_core.mesh.rank_group import RankGroup
from omni_core.plugin.errors import InputError, OmniError, summarize

# An error's class decides whether the request or the stage is at fault. The first to fit is sent.
_ERROR_CLASSES: tuple[type[Exception], ...] = (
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


class OutOfStepError(RuntimeError):
    """A replica's ranks no longer make the same collective calls, so all must be restarted."""


class Failure(NamedTuple):
    """A Failure is an error, in a form that can be sent to other ranks."""

    class_index: int
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        """Describes an error, under the nearest class that every rank knows."""
        fitting = (known for known in _ERROR_CLASSES if isinstance(error, known))
        error_class = next(fitting, RuntimeError)
        message = str(error) if type(error) is error_class else summarize(error)
        return cls(_ERROR_CLASSES.index(error_class), message)

    def error(self) -> Exception:
        """Returns an exception to raise on this rank."""
        return _ERROR_CLASSES[self.class_index](self.message)


@dataclass(frozen=True)
class _TensorOutline:
    """Stands for a tensor that has yet to be sent."""

    shape: torch.Size
    dtype: torch.dtype


def result_or_error(work: Callable[[], Any]) -> Any:
    """Returns the work's result or its error. Raising at once would leave other ranks waiting."""
    try:
        return work()
    except Exception as error:
        return error


def exchange_outcomes(group: RankGroup, outcome: Any, device: torch.device) -> Iterator[Any]:
    """Yields every member's outcome, in order of rank. If one is an error, all members raise.

    An outcome holds tensors of any shapes, nested in any way. Each is sent as it is read, so all
    members must read equally many.
    """
    if isinstance(outcome, Exception):
        group.all_gather_values(Failure.of(outcome))
        raise outcome
    outlines = group.all_gather_values(
        tree_map_only(Tensor, lambda x: _TensorOutline(x.shape, x.dtype), outcome)
    )
    for outline in outlines:
        if isinstance(outline, Failure):
            raise outline.error()

    def broadcast(x: Tensor | _TensorOutline, source: int) -> Tensor:
        if isinstance(x, _TensorOutline):
            x = torch.empty(x.shape, dtype=x.dtype, device=device)
        return group.broadcast(x.contiguous(), source)

    for source, outline in enumerate(outlines):
        tree = outcome if source == group.rank else outline
        yield tree_map_only((Tensor, _TensorOutline), partial(broadcast, source=source), tree)


def run_across_ranks(
    group: RankGroup, tasks: Sequence[Callable[[], Tensor]], device: torch.device
) -> Iterator[Tensor]:
    """Shares tasks out among the members, one each in a round, and yields all results in order."""
    if group.size == 1:
        yield from (task() for task in tasks)
        return
    for first in range(0, len(tasks), group.size):
        this_round = tasks[first : first + group.size]
        outcome = result_or_error(this_round[group.rank]) if group.rank < len(this_round) else None
        yield from (
            result for result in exchange_outcomes(group, outcome, device) if result is not None
        )
