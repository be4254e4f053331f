"""What the operators' cases share."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from omni_core.api import Limits, Problem
from omni_core.kernels.selection import Choice, Selector

T = TypeVar("T")


class Case(Protocol):
    def problem(self) -> Problem: ...

    def run(self, selector: Selector, kernel: str | None) -> tuple[Tensor, Choice]: ...

    def expected(self) -> tuple[Tensor, torch.dtype]:
        """The result in float64 on the host, and the dtype that the kernel must give."""
        ...


@dataclass
class Draw:
    """Shapes follow `shapes` and values follow torch's seed, so a case can be drawn with others."""

    shapes: random.Random
    limits: Limits
    dtype: torch.dtype
    device: torch.device
    tensors: list[Tensor]

    def pick(self, *options: T) -> T:
        return self.shapes.choice(options)

    def maybe(self, feature: str) -> bool:
        return feature in self.limits.features and self.pick(False, True)

    def other_dtype(self) -> torch.dtype:
        mixes = self.maybe("mixed_dtypes")
        return self.pick(torch.float32, torch.bfloat16, torch.float16) if mixes else self.dtype

    def keep(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor.to(self.device))
        return self.tensors[-1]

    def tensor(self, *shape: int, dtype: torch.dtype | None = None, gain: float = 1.0) -> Tensor:
        """Contiguous, transposed, a misaligned slice of wider rows, or every other element."""
        layout = self.pick("plain", "plain", "transposed", "slice", "gaps")
        stored = list(shape)
        swap = self.shapes.randrange(max(len(shape) - 2, 1)) + (len(shape) > 2)
        if layout == "transposed":
            stored[swap], stored[swap - 1] = stored[swap - 1], stored[swap]
        stored[-1] = {"slice": stored[-1] + 3, "gaps": stored[-1] * 2}.get(layout, stored[-1])
        base = self.keep((torch.randn(stored) * gain).to(dtype or self.dtype))
        if layout == "transposed":
            return base.transpose(swap, swap - 1)
        return {"slice": base[..., 1:-2], "gaps": base[..., ::2]}.get(layout, base)


Scenarios = Sequence[tuple[str, Callable[[Draw], Any]]]
