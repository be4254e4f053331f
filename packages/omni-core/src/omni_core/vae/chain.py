"""An encoder or a decoder as a list of steps, each of which says how far it looks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor

from omni_core.api import VaeGeometry
from omni_core.vae.grid import Span

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Step:
    start: Callable[[], Function]
    """Gives a function for one picture, or for one video's chunks in order."""
    channels: tuple[int, int]
    """Of its input and its output."""
    zoom: Fraction = Fraction(1)
    time_zoom: Fraction = Fraction(1)
    reach: int | None = 0
    """How many input pixels it reads around those under an output. None if it reads them all."""
    copies: float = 1
    """How many tensors of its output's size it holds at once."""
    history: int = 0
    """How many values of earlier chunks it keeps, for each input pixel."""
    normalizes: bool = False
    """Whether it has a GroupNorm, which ties each output to the whole picture."""


@dataclass(frozen=True, kw_only=True)
class Chain:
    steps: Sequence[Step]
    geometry: VaeGeometry
    decodes: bool
    is_video: bool = False
    is_opaque: bool = False
    """Its steps' reach is unknown, so its tiles need an overlap."""

    def chunks(self, x: Tensor) -> list[Tensor]:
        """A video is run a latent frame at a time."""
        if not self.is_video:
            return [x]
        size = 1 if self.decodes else self.geometry.temporal
        ends = range(1, x.shape[2] + 1, size)
        return [x[:, :, max(end - size, 0) : end] for end in ends]


def zoom_of(steps: Sequence[Step]) -> Fraction:
    return math.prod((step.zoom for step in steps), start=Fraction(1))


def windows(steps: Sequence[Step], length: int, wanted: Span) -> list[Span]:
    """What each step must read to give the wanted part of the last one's output, and that part."""
    lengths = [length]
    for step in steps[:-1]:
        lengths.append(int(lengths[-1] * step.zoom))
    found = [wanted]
    for step, limit in zip(reversed(steps), reversed(lengths), strict=True):
        start, end = found[0]
        reach = aligned(step, step.reach or 0)
        start, end = math.floor(start / step.zoom) - reach, math.ceil(end / step.zoom) + reach
        found.insert(0, (max(start, 0), min(end, limit)))
    return found


def aligned(step: Step, pixels: int) -> int:
    """Rounds up, so that a strided step reads the same pixels as in the whole picture."""
    return pixels + -pixels % step.zoom.denominator


def start_tile(steps: Sequence[Step], size: Sequence[int], rows: Span, columns: Span) -> Function:
    """From the steps' whole input to one part of their output. Each step computes only the margin
    that later ones read, so margins are cheap where pixels are many."""
    across = zip(windows(steps, size[0], rows), windows(steps, size[1], columns), strict=True)
    (first, *later), functions = across, [step.start() for step in steps]

    def run(x: Tensor) -> Tensor:
        x, read = x[..., slice(*first[0]), slice(*first[1])], first
        for step, function, wanted in zip(steps, functions, later, strict=True):
            top, left = (int(span[0] * step.zoom) for span in read)
            (y0, y1), (x0, x1) = read = wanted
            x = function(x)[..., y0 - top : y1 - top, x0 - left : x1 - left]
        return x

    return run


def start_whole(steps: Sequence[Step]) -> Function:
    functions = [step.start() for step in steps]

    def run(x: Tensor) -> Tensor:
        for function in functions:
            x = function(x)
        return x

    return run
