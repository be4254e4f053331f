"""The stage contract: a loaded model that turns a request into typed chunks."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from omni_core.api.answers import TokenLogprob, ToolCall
from omni_core.api.cores import Cores
from omni_core.api.kernel import KernelSelector
from omni_core.api.memory import MemoryEstimate
from omni_core.api.platform import Platform
from omni_core.api.provenance import Provenance
from omni_core.options.model import Options


@dataclass(frozen=True, kw_only=True)
class Request:
    """A Request is what one stage is asked to do."""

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
    """A Chunk is one piece of a stage's output.

    Later versions add kinds, so skip those that you do not know.
    """

    request: int = 0
    """The position of its prompt in the call."""
    stage: int = 0
    """The id of the stage that made it. The runtime sets this and `request`."""


@dataclass(frozen=True, kw_only=True)
class Progress(Chunk):
    """Progress says how many steps of a request are done."""

    step: int
    total: int
    unit: str = "step"
    """What is counted: "step", "second" of a recording, or "character" of a text to be spoken."""


@dataclass(frozen=True, kw_only=True)
class Notice(Chunk):
    """A Notice tells the caller something about the result that cannot be seen by looking at it.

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
    """Text is the next piece of a sample's text."""

    sample: int
    text: str
    """The answer itself, without the model's reasoning and tool calls."""
    tokens: tuple[int, ...] = ()
    """All the tokens since the last piece, whichever part of the answer they are in."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    """If the request asks for them: one for each of `tokens`, apart from a final stop token."""
    finish_reason: str | None = None
    """On the last piece: "stop", "length" or "tool_calls"."""
    prompt_tokens: int = 0
    """It is on the last piece, and may be on the first too."""
    cached_tokens: int = 0
    """On the last piece: how many of the prompt's tokens came from the prefix cache."""


@dataclass(frozen=True, kw_only=True)
class Embedding(Chunk):
    """An Embedding is the vector that stands for one text."""

    sample: int
    vector: NDArray[np.float32]
    """[dimensions]."""
    prompt_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Transcript(Chunk):
    """A Transcript is the next piece of what was heard, in a pipeline that goes on to answer it."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Word:
    """A Word is one word of a `Segment`, in seconds from the start of the recording."""

    start: float
    end: float
    text: str
    """It includes its punctuation and any space before it, so the words join to their segment."""
    probability: float


@dataclass(frozen=True, kw_only=True)
class Segment(Chunk):
    """A Segment is a stretch of a recording, in seconds from its start, and what was said in it."""

    start: float
    end: float
    text: str
    language: str | None = None
    """Its English name in lower case, such as "german"."""
    words: tuple[Word, ...] = ()
    """It is empty if the stage does not time words."""
    tokens: tuple[int, ...] = ()
    temperature: float | None = None
    """The temperature at which it was decoded. This and the scores are None if they are unknown."""
    avg_logprob: float | None = None
    """The mean log-probability of its tokens. Under -1, the text is doubtful."""
    compression_ratio: float | None = None
    """How well its window's text compresses. Over 2.4, the text is probably repeating itself."""
    no_speech_prob: float | None = None
    """The model's own estimate that its window has no speech."""


@dataclass(frozen=True, kw_only=True)
class Tensors(Chunk):
    """Tensors carries a sample's intermediate results, by name, to the next stage."""

    sample: int
    tensors: Mapping[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Picture(Chunk):
    """A Picture is a sample's finished image."""

    sample: int
    image: Image
    provenance: Provenance | None = None


@dataclass(frozen=True, kw_only=True)
class Preview(Chunk):
    """A Preview is a rough image of a sample that is still being denoised.

    It goes to the caller, and never to another stage.
    """

    sample: int
    index: int
    """Its place among the sample's previews, from 0."""
    image: Image


@dataclass(frozen=True, kw_only=True)
class Video(Chunk):
    """A Video is a sample's finished frames. Its sound comes as `Audio`."""

    sample: int
    frames: Sequence[Image]
    fps: float
    provenance: Provenance | None = None


@dataclass(frozen=True, kw_only=True)
class Audio(Chunk):
    """Audio is a sample's sound, or the next piece of it."""

    sample: int
    waveform: NDArray[np.float32]
    """[channels, samples], from -1 to 1."""
    sample_rate: int
    provenance: Provenance | None = None


@dataclass(frozen=True, kw_only=True)
class Actions(Chunk):
    """Actions is a sample's plan for a robot."""

    sample: int
    values: NDArray[np.float32]
    """[steps, the numbers in one action]."""


class Emitter(ABC):
    """An Emitter is an `emit` that can also be used without waiting.

    It lets one thread pass on a whole step of a batch: offer each request its chunk, and then flush
    each. From a worker process they travel as one message. The `emit` that `Stage.run` is given may
    be a plain function instead, so test it with `isinstance`.
    """

    @abstractmethod
    def __call__(self, chunk: Chunk) -> None:
        """Passes a chunk on, as `Stage.run` describes."""

    @abstractmethod
    def offer(self, chunk: Chunk) -> bool:
        """Takes a chunk of output if that needs no waiting, and returns whether it did.

        It refuses while the reader is behind or the request is cancelled, and may refuse a large
        chunk. Then emit that chunk from the request's own thread, before you offer any later one.
        """

    @abstractmethod
    def flush(self) -> None:
        """Sends the chunks that `offer` has taken. Until then, they may be held back."""


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    """A StageSpec is what is known about a stage before it starts, even without its device."""

    stage_id: int
    kind: str = ""
    model: str | None
    settings: Mapping[str, Any]
    """The resolved settings by the deploy file's key names, as `omni plan --json` shows them. A
    family's own keys are among them. Keys that nobody declares are in "engine_extras". A stage that
    starts on an accelerator beside others also finds "memory_share_bytes", to keep within."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where each setting came from, such as a file and a line, for use in error messages."""
    rank: int = 0
    """Its place among the ranks of its replica, where `parallel_config` asks for several."""
    rendezvous: str | None = None
    """Where those ranks meet: file://PATH, or tcp://HOST:PORT with a store already open. It is None
    for a single rank, and before the stage starts."""


@dataclass(frozen=True, kw_only=True)
class StageSetup(StageSpec):
    """A StageSetup is given to a stage's factory, which loads the model and returns a `Stage`."""

    platform: Platform
    kernels: KernelSelector
    """Runs the stage's own operator calls on the platform's kernels."""
    cores: Cores = field(default_factory=Cores)
    """Stages in one process take turns on a CPU. Compute each step inside `cores.turn()`."""
    expected_request: Request | None = None
    """The request that memory should be planned for, if one is known."""
    stock: "Callable[[], Stage] | None" = None
    """Creates omni's own stage of this kind. A backend's or a family's factory may wrap it in a
    `StageWrapper`, or return it for a model that it does not run itself."""


class Stage(ABC):
    """A Stage is a loaded model that turns a request into typed chunks.

    The attributes declare what the stage can do. The runtime and the server go by these, and never
    by the name of its kind. Set them on the class or, where they depend on the model, in
    `__init__`.
    """

    takes: tuple[type[Chunk], ...] = (Chunk,)
    """The kinds of chunk that it reads. Each stage that it reads from must make one of them."""
    streams_input: bool = False
    """It starts on the first chunk, and reads `upstream` as it arrives. Otherwise it starts after
    the last, with the joined text as `prompt`, and a picture, video or joined sound as `input`."""
    full_duplex: bool = False
    """It listens while it speaks, as a pipeline's only stage. A live session is one `run`, whose
    `upstream` is the microphone's mono `Audio`. An answer is the `Text` and `Audio` that it emits,
    up to a `Text` with a `finish_reason`. On a `Text` from `upstream` whose `finish_reason` is
    "cancelled", it drops any answer and then emits that chunk. It returns when `upstream` ends."""
    options: Collection[str] | None = None
    """The names of the options that it reads. With None, it gets those that no other stage names.
    A class that sets `options_model`, and not this, reads that model's options."""
    options_model: type[Options] | None = None
    """Declares its options' types and limits. Call its `parse` in `check` and `run`. A server
    passes on only the plain values and uploads that it declares."""
    concurrency: int = 1
    """How many threads may be in `run` at once. `check` may be called beside them."""
    is_diffusion: bool = False
    """It denoises from one prompt, as a diffusers pipeline does. So it takes steps and guidance,
    and no conversation or named voice."""
    transcribes: bool = False
    """Its text is what was said in its input, rather than an answer to it."""
    batches_in_step: bool = False
    """The requests of a batch advance together, so one that waits in `emit` holds up the rest."""
    survives_fork: bool = False
    """It still works in a child of the process that created it."""
    reads_own_defaults: bool = False
    """It reads `default_sampling_params` from its settings, so they are not added to requests."""
    components: Mapping[str, Any] = MappingProxyType({})
    """Its torch models by name. `explain` reports the kernels that they have run."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        model = vars(cls).get("options_model")
        if model is not None and "options" not in vars(cls):
            cls.options = frozenset(model.declared())

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        """Raises `InputError` for settings that no model could honour. It reads no files.

        `omni plan` calls this on a family's stages, and so does a pipeline before any stage loads.
        """
        return

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        """Raises `InputError` for a model that would not load. It downloads no weights."""
        return

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate | None:
        """Returns what the stage will take on each of its devices, or None if that is unknown.

        It must download no weights, and must not need the device. `omni plan` calls it, and so
        does a pipeline whose stages share an accelerator. An error counts as None.
        """
        return None

    @classmethod
    def expected_edges(
        cls, spec: StageSpec, may_read_model: bool
    ) -> tuple[tuple[type[Chunk], ...], type[Chunk] | None]:
        """Returns what the stage will take and make, so that edges are checked before it loads.

        Override it where these depend on the settings or the model. None means not yet known.
        """
        makes: object = cls.makes
        return cls.takes, makes if isinstance(makes, type) else None

    @property
    @abstractmethod
    def makes(self) -> type[Chunk]:
        """Returns the kind of chunk that is its main output."""

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raises `InputError`, quickly, for any part of the request that it would not honour."""

    @abstractmethod
    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        """Serves one request, and gives its output to `emit`.

        Call `emit` at least once a step. It raises when the request is cancelled, and the stage
        must then stop and stay usable. It blocks while the reader is behind. A bare `Chunk()` goes
        nowhere, and gives a request that is waiting the chance to be cancelled. `emit` may be an
        `Emitter`.
        """

    def failure(self) -> str | None:
        """Returns why the stage can serve no more requests, or None while it is healthy.

        It is called often, from another thread. A stage that gives a reason is started again.
        """
        return None

    def effective(self) -> Mapping[str, Any]:
        """Returns the settings in force, read from its engine, by the deploy file's key names."""
        return {}

    def explain(self) -> Sequence[str]:
        """Returns lines for `explain` on how it runs, beyond the kernels of its `components`."""
        return ()

    def sleep(self) -> Callable[[], None] | None:
        """Frees the device but keeps the weights on the host, and returns what wakes the stage.

        This is sleep at level 1, and is optional. A stage that returns None, or raises, is closed
        instead, and is created again when it wakes. No request runs until it has woken. If the
        function that wakes it raises, it must leave the stage asleep, to be called again later.
        """
        return None

    @abstractmethod
    def close(self) -> None:
        """Releases the model."""


class StageWrapper(Stage):
    """A StageWrapper passes everything on to another stage, including the abilities it declares.

    Subclass it, and override what should differ. Only `sleep` is not passed on, since a wrapper
    may hold memory or graphs of its own. If yours holds none, have it return `self.inner.sleep()`.
    """

    def __init__(self, inner: Stage) -> None:
        self.inner = inner
        for ability in inspect.get_annotations(Stage):
            setattr(self, ability, getattr(inner, ability))

    @property
    def makes(self) -> type[Chunk]:
        return self.inner.makes

    def check(self, request: Request) -> None:
        self.inner.check(request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self.inner.run(request, emit)

    def failure(self) -> str | None:
        return self.inner.failure()

    def effective(self) -> Mapping[str, Any]:
        return self.inner.effective()

    def explain(self) -> Sequence[str]:
        return self.inner.explain()

    def close(self) -> None:
        self.inner.close()
