"""The stage contract: a loaded model that turns a request into typed chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class Request:
    seed: int
    """Sample i draws from `torch.Generator("cpu").manual_seed(seed + i)`."""
    n: int = 1
    prompt: str | None = None
    input: object = None
    options: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Later versions add kinds, so skip those that you do not know."""

    request: int = 0
    """The position of its prompt in the call."""


@dataclass(frozen=True, kw_only=True)
class Progress(Chunk):
    step: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Picture(Chunk):
    sample: int
    image: Image


@dataclass(frozen=True, kw_only=True)
class Video(Chunk):
    sample: int
    frames: Sequence[Image]
    fps: float


@dataclass(frozen=True, kw_only=True)
class Audio(Chunk):
    sample: int
    waveform: NDArray[np.float32]
    """[channels, samples], from -1 to 1."""
    sample_rate: int


class Stage(ABC):
    @property
    @abstractmethod
    def makes(self) -> type[Chunk]:
        """The kind of its main output."""

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raises `InputError`, quickly, for any part of the request that it would not honour."""

    @abstractmethod
    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        """Calls `emit` at least once a step. If that raises, the stage stops and stays usable."""

    @abstractmethod
    def close(self) -> None:
        """Releases the model."""
