"""The records in a family's `conformance_models` table: tiny models with seeded weights."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Place = Callable[[Tensor], Tensor]
"""Moves an input to the device and dtype of the model under test."""


@dataclass(frozen=True, kw_only=True)
class ConformanceModel:
    """A stock model that is optimized on each backend, and compared with itself in float32.

    A table holds functions that return one. They are called with torch's generator seeded.
    """

    model: Any
    run: Callable[[Any, Place], Tensor]
    """Runs the model that it is given, always on the same inputs, and returns the output."""
    operators: Collection[str]
    """The operators that the model must offer to a backend that has kernels for them."""
    autocast: bool = False
    """Its weights stay in float32, and it runs under autocast to the backend's dtype."""
