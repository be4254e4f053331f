"""The stage contract: a loaded model that turns a request into typed chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from omni_core.api.platform import Platform


@dataclass(frozen=True, kw_only=True)
class Request:
    seed: int
    """Sample i draws from `torch.Generator("cpu").manual_seed(seed + i)`."""
    n: int = 1
    prompt: str | None = None
    input: object = None
    options: Mapping[str, object] = field(default_factory=dict)
    upstream: "Iterable[Chunk] | None" = None
    """What the stages before this one made. `check` is given an empty one."""


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Later versions add kinds, so skip those that you do not know."""

    request: int = 0
    """The position of its prompt in the call."""
    stage: int = 0
    """The id of the stage that made it. The runtime sets both."""


@dataclass(frozen=True, kw_only=True)
class Progress(Chunk):
    step: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Notice(Chunk):
    """Tells the caller something about the result that cannot be seen by looking at it.

    It goes to the caller from any stage of a pipeline, and never to another stage.
    """

    code: str
    """A fixed name that programs can test for, such as "approximate_tiles"."""
    message: str
    """What happened and what to do about it, for a person to read."""
    sample: int | None = None
    """The sample that it is about, if the stage says which."""


@dataclass(frozen=True, kw_only=True)
class Text(Chunk):
    """The next piece of a sample's text."""

    sample: int
    text: str
    tokens: tuple[int, ...] = ()
    finish_reason: str | None = None
    """On the last piece: "stop" or "length"."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt that came from the prefix cache. Both are on the last piece."""


@dataclass(frozen=True, kw_only=True)
class Transcript(Chunk):
    """The next piece of what was heard, in a pipeline that goes on to answer it."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Segment(Chunk):
    """A stretch of a recording, in seconds from its start, and what was said in it."""

    start: float
    end: float
    text: str
    language: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tensors(Chunk):
    sample: int
    tensors: Mapping[str, Tensor]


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
    """A sample's sound, or the next piece of it."""

    sample: int
    waveform: NDArray[np.float32]
    """[channels, samples], from -1 to 1."""
    sample_rate: int


@dataclass(frozen=True, kw_only=True)
class Actions(Chunk):
    """A sample's plan for a robot."""

    sample: int
    values: NDArray[np.float32]
    """[steps, the numbers in one action]."""


@dataclass(frozen=True, kw_only=True)
class StageSetup:
    """What an `omni.stages` entry point is called with. It returns a `Stage`."""

    stage_id: int
    model: str | None
    settings: Mapping[str, Any]
    """Resolved, by the deploy file's key names. A kind's own keys are in "engine_extras"."""
    platform: Platform


class Stage(ABC):
    takes: tuple[type[Chunk], ...] = (Chunk,)
    """The kinds that it reads from the stages before it. Those must each make one of them."""
    streams_input: bool = False
    """It starts on the first chunk, and reads `upstream` as it arrives. Otherwise it starts after
    the last, with the text joined as `prompt`, and a picture or the joined sound as `input`."""
    full_duplex: bool = False
    """It listens while it speaks, as a pipeline's only stage. A live session is one `run`, whose
    `upstream` is the microphone's mono `Audio`. An answer is the `Text` and `Audio` that it emits,
    up to a `Text` with a `finish_reason`. On a `Text` from `upstream` whose `finish_reason` is
    "cancelled", it drops any answer and then emits that chunk. It returns when `upstream` ends."""
    options: Collection[str] | None = None
    """The request options that it reads. None takes whichever no other stage names."""
    concurrency: int = 1
    """How many threads may be in `run` at once. `check` may be called beside them."""

    @property
    @abstractmethod
    def makes(self) -> type[Chunk]:
        """The kind of its main output."""

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raises `InputError`, quickly, for any part of the request that it would not honour."""

    @abstractmethod
    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        """Calls `emit` at least once a step. If that raises, the stage stops and stays usable.

        `emit` blocks while the reader is behind. A bare `Chunk()` goes nowhere, and gives a request
        that is waiting the chance to be cancelled.
        """

    def effective(self) -> Mapping[str, Any]:
        """The settings in force, read from its engine, by the deploy file's key names."""
        return {}

    @abstractmethod
    def close(self) -> None:
        """Releases the model."""
