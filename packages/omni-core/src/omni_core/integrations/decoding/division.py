"""Describes a language model of which this rank holds a share, and joins the ranks' results."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, cat, nn
from torch.nn import functional

from omni_core.mesh.rank_group import RankGroup

Segments = Generator[Tensor, Tensor, Tensor]
"""A step that pauses wherever the ranks must add up their results. It yields this rank's addend,
[tokens, width], is sent the sum, and at last returns the logits. On one rank it never pauses."""

_ATTRIBUTE = "_omni_division"


@dataclass(frozen=True)
class Division:
    """A Division says which ranks hold a model between them. By default, one holds all of it."""

    ranks: RankGroup = field(default_factory=RankGroup)
    vocabulary: Sequence[int] = ()
    """How many rows of the output head each rank holds."""

    @property
    def is_divided(self) -> bool:
        """Whether other ranks hold the rest of the model."""
        return self.ranks.size > 1

    def attach(self, model: nn.Module) -> None:
        """Keeps it on the model, where `division_of` finds it."""
        vars(model)[_ATTRIBUTE] = self

    def on_first_rank(self, residual: Tensor) -> Tensor | None:
        """Returns the residual on the first rank only, so that the ranks' sum has it once."""
        return None if self.ranks.rank else residual

    def whole_logits(self, logits: Tensor) -> Tensor:
        """Joins every rank's logits, each of which covers that rank's part of the vocabulary."""
        if not self.is_divided:
            return logits
        if not logits.numel():
            return logits.new_empty(*logits.shape[:-1], sum(self.vocabulary))
        padded = functional.pad(logits, (0, max(self.vocabulary) - logits.shape[-1]))
        gathered = padded.new_empty(self.ranks.size, *padded.shape)
        self.ranks.all_gather(gathered, padded[None].contiguous())
        parts = zip(gathered, self.vocabulary, strict=True)
        return cat([part[..., :width] for part, width in parts], dim=-1)


def division_of(model: nn.Module) -> Division:
    """Returns how a model is divided."""
    division: Division = vars(model).get(_ATTRIBUTE) or Division()
    return division


def resume(segments: Segments, total: Tensor | None) -> tuple[Tensor, bool]:
    """Runs the next segment on the last one's sum. Returns its result, and whether it is the last.

    The first segment is given None.
    """
    try:
        return next(segments) if total is None else segments.send(total), False
    except StopIteration as end:
        return end.value, True


def run_segments(segments: Segments, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs a whole step, and returns this rank's logits. `add_up` turns an addend into the sum."""
    result, is_last = resume(segments, None)
    while not is_last:
        result, is_last = resume(segments, add_up(result))
    return result
