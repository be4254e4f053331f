"""What the operators' test cases share: their interface, and how their inputs are drawn."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from omni_core.api import Limits, Platform, Problem
from omni_core.kernels.selection import Choice, Selector

T = TypeVar("T")


class KernelCase(Protocol):
    """A KernelCase is one call to an operator, together with its right answer."""

    def problem(self) -> Problem:
        """Returns the call as kernel selection sees it."""

    def run(self, selector: Selector, kernel: str | None) -> tuple[Tensor, Choice]:
        """Runs the call on the named kernel, or on the one that selection picks."""

    def expected(self) -> tuple[Tensor, torch.dtype]:
        """Returns the result in float64 on the host, and the dtype that the kernel must give."""


@dataclass
class Draw:
    """A Draw makes the random choices and inputs of one case, within a kernel's limits.

    Shapes follow `shapes` and values follow torch's seed, so the same case can be drawn again with
    other values.
    """

    shapes: random.Random
    limits: Limits
    dtype: torch.dtype
    device: torch.device
    platform: Platform
    inputs: list[Tensor] = field(default_factory=list)
    """The tensors that the kernel must leave alone."""

    def pick(self, *options: T) -> T:
        """Returns one of the options."""
        return self.shapes.choice(options)

    def maybe(self, feature: str) -> bool:
        """Returns whether to use a feature: half of the time, if the kernel declares it."""
        return feature in self.limits.features and self.pick(False, True)

    def other_dtype(self) -> torch.dtype:
        """Returns a dtype for a weight or an output, which may differ if the kernel allows it."""
        if self.maybe("mixed_dtypes"):
            return self.pick(torch.float32, torch.bfloat16, torch.float16)
        return self.dtype

    def as_input(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the device, and adds it to `inputs`."""
        self.inputs.append(tensor.to(self.device))
        return self.inputs[-1]

    def tensor(self, *shape: int, dtype: torch.dtype | None = None, gain: float = 1.0) -> Tensor:
        """Returns a random input in one of the layouts that trip kernels up.

        It is contiguous, transposed, a misaligned slice of wider rows, or every other element.
        """

        def stored(*sizes: int) -> Tensor:
            return self.as_input((torch.randn(sizes) * gain).to(dtype or self.dtype))

        layout = self.pick("plain", "plain", "transposed", "slice", "gaps")
        # "transposed" swaps `axis` with the dimension before it. For a matrix, those are 0 and -1.
        axis = self.shapes.randrange(max(len(shape) - 2, 1))
        if len(shape) > 2:
            axis += 1
        *rows, width = shape
        match layout:
            case "transposed":
                sizes = list(shape)
                sizes[axis], sizes[axis - 1] = sizes[axis - 1], sizes[axis]
                return stored(*sizes).transpose(axis, axis - 1)
            case "slice":
                return stored(*rows, width + 3)[..., 1:-2]
            case "gaps":
                return stored(*rows, width * 2)[..., ::2]
        return stored(*shape)


class Scenario(NamedTuple):
    """A Scenario is a kind of case, from which one is drawn for each dtype."""

    title: str
    make: Callable[[Draw], KernelCase]
    is_slow: bool = False
    """It runs once and in one dtype, to keep the suite quick."""
