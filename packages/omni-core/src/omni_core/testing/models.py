"""The records with which a family gives conformance its tiny models and a request for them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from omni_core.api import Request

Place = Callable[[Tensor], Tensor]
"""Moves an input to the device and dtype of the model under test."""


@dataclass(frozen=True, kw_only=True)
class ConformanceModel:
    """A ConformanceModel is optimized on each backend, and compared with itself in float32.

    A `conformance_models` table holds functions that return one. They are called with torch's
    generator seeded.
    """

    model: Any
    run: Callable[[Any, Place], Tensor]
    """Runs the model that it is given, always on the same inputs, and returns the output."""
    operators: Collection[str]
    """The operators that the model must call through omni, if the backend has kernels for them."""
    autocast: bool = False
    """Its weights stay in float32, and it runs under autocast to the backend's dtype."""


@dataclass(frozen=True, kw_only=True)
class ConformanceVae:
    """A ConformanceVae is a tiny VAE on which `vae_decode` and `vae_encode` kernels are checked.

    A `conformance_models` table holds these as they are. Their shapes leave out the batch.
    """

    build: Callable[[], Any]
    latent_shapes: Sequence[tuple[int, ...]]
    pixel_shapes: Sequence[tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class SampleRequest(Request):
    """A SampleRequest is a request together with the settings that its model should start with."""

    seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for `Omni`, such as `stage_overrides`."""
