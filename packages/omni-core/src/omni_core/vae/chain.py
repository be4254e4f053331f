"""Describes an encoder or a decoder as a list of steps, each of which says how far it looks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from omni_core.api import InputError, VaeGeometry
from omni_core.vae.grid import Span

Function = Callable[[Tensor], Tensor]

DOUBLE = Fraction(2)
HALF = Fraction(1, 2)
HISTORY_FRAMES = 2
"""How many earlier frames a causal convolution keeps."""


@dataclass(frozen=True, kw_only=True)
class ChainStep:
    """A ChainStep is one block of a network, with what tiling and memory estimates need of it."""

    start: Callable[[], Function]
    """Returns a new function that runs the block. A video's keeps earlier frames, so it serves one
    tile of one video, and takes its chunks in order."""
    channels: tuple[int, int]
    """The channels of its input and of its output."""
    zoom: Fraction = Fraction(1)
    """The output's height and width, over the input's."""
    time_zoom: Fraction = Fraction(1)
    """The output's frames, over the input's."""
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
    """A Chain is all the steps from latents to pixels, or from pixels to latents."""

    steps: Sequence[ChainStep]
    geometry: VaeGeometry
    decodes: bool
    is_video: bool = False
    is_opaque: bool = False
    """Its steps' reach is unknown, so its tiles need an overlap."""

    @property
    def input_scale(self) -> int:
        """How many of the input's values lie along each side of one latent."""
        return 1 if self.decodes else self.geometry.spatial

    def chunks(self, x: Tensor) -> list[Tensor]:
        """Splits a video into the input for each latent frame. A picture is one chunk."""
        if not self.is_video:
            return [x]
        return causal_chunks(x, 1 if self.decodes else self.geometry.temporal)


def causal_chunks(video: Tensor, frames: int) -> list[Tensor]:
    """Splits a video into its first frame, and then chunks of so many frames."""
    ends = range(1, video.shape[2] + 1, frames)
    return [video[:, :, max(end - frames, 0) : end] for end in ends]


def weighted_layers(module: nn.Module) -> list[Any]:
    """Returns a module's convolutions and linear layers, in order."""
    layer_classes = (nn.Conv2d, nn.Conv3d, nn.Linear)
    return [layer for layer in module.modules() if isinstance(layer, layer_classes)]


def module_step(
    module: Any, start: Callable[[], Function] | None = None, **overrides: Any
) -> ChainStep:
    """Returns a step whose fields are read from a module's weights, apart from the overrides.

    It calls the module itself, unless `start` is given.
    """
    shapes = [layer.weight.shape for layer in weighted_layers(module)]
    temporal_filters = [shape for shape in shapes if len(shape) == 5 and shape[2] > 1]
    fields: dict[str, Any] = {
        "channels": (shapes[0][1], shapes[-1][0]),
        "reach": sum(shape[-1] // 2 for shape in shapes if len(shape) > 2),
        "history": HISTORY_FRAMES * sum(shape[1] for shape in temporal_filters),
        "copies": 3 if len(shapes) > 1 else 1,
    }
    return ChainStep(start=start or (lambda: module), **(fields | overrides))


def run_at_scale(function: Function, zoom: Fraction, x: Tensor) -> Tensor:
    """Runs a whole network, and checks that it scales the picture as the tiles' places assume."""
    output = function(x)
    if abs(output.shape[-1] - x.shape[-1] * zoom) >= 1:
        raise InputError("This VAE's scale is not its configuration's. Turn tiling off.")
    return output


def zoom_of(steps: Sequence[ChainStep]) -> Fraction:
    """Returns how much the steps enlarge each side, together."""
    return math.prod((step.zoom for step in steps), start=Fraction(1))


def input_spans(steps: Sequence[ChainStep], length: int, wanted: Span) -> list[Span]:
    """Returns the span that each step must read, along one side, to give the `wanted` output.

    `wanted` itself ends the list. `length` is the length of that side of the first step's input.
    """
    input_lengths = [length]
    for step in steps[:-1]:
        input_lengths.append(int(input_lengths[-1] * step.zoom))
    spans = [wanted]
    for step, input_length in zip(reversed(steps), reversed(input_lengths), strict=True):
        output_start, output_end = spans[0]
        reach = aligned(step, step.reach or 0)
        start = math.floor(output_start / step.zoom) - reach
        end = math.ceil(output_end / step.zoom) + reach
        spans.insert(0, (max(start, 0), min(end, input_length)))
    return spans


def aligned(step: ChainStep, pixels: int) -> int:
    """Rounds a margin up, so that a strided step reads the same pixels as in the whole picture."""
    return pixels + -pixels % step.zoom.denominator


def start_tile(
    steps: Sequence[ChainStep], size: Sequence[int], rows: Span, columns: Span
) -> Function:
    """Returns a function from the steps' whole input to one tile of their output.

    Each step computes only the margin that later steps read, so the margin is thinnest in a
    decoder's last and largest layers.
    """
    row_spans = input_spans(steps, size[0], rows)
    column_spans = input_spans(steps, size[1], columns)
    functions = [step.start() for step in steps]

    def needed_part(spans: list[Span], index: int) -> slice:
        """Returns the part of a step's output that the next one reads."""
        origin = int(spans[index][0] * steps[index].zoom)
        start, end = spans[index + 1]
        return slice(start - origin, end - origin)

    def run(x: Tensor) -> Tensor:
        x = x[..., slice(*row_spans[0]), slice(*column_spans[0])]
        for index, function in enumerate(functions):
            x = function(x)
            x = x[..., needed_part(row_spans, index), needed_part(column_spans, index)]
        return x

    return run


def start_whole(steps: Sequence[ChainStep]) -> Function:
    """Returns a function that runs the steps on a whole picture, or on a video's next chunk."""
    functions = [step.start() for step in steps]

    def run(x: Tensor) -> Tensor:
        for function in functions:
            x = function(x)
        return x

    return run
