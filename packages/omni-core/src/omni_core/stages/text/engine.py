"""Defines what the text stage asks of an engine, which deals only in tokens.

Templates, text and stop strings are the stage's work.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from omni_core.api import OmniError

if TYPE_CHECKING:
    from omni_core.integrations.decoding.adapters import Adapter
    from omni_core.stages.text.vllm_adapter import VllmAdapter


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling says how one answer's tokens are drawn.

    Its values have been checked, and the model's defaults have been filled in.
    """

    seed: int
    max_tokens: int
    """The answer's longest length, which fits in `max_model_len` after the prompt."""
    min_tokens: int = 0
    temperature: float = 0.0
    """At 0, the likeliest token is always chosen."""
    top_k: int = 0
    """At 0, every token is kept."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_token_ids: frozenset[int] = frozenset()
    """The only tokens that end the answer. They include the model's, unless those are ignored."""
    suppressed: tuple[int, ...] = ()
    """Tokens that are never drawn."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """What is added to some tokens' logits, before the penalties."""
    logprobs: int | None = None
    """Unless it is None, each token comes with its `StepLogprobs`, with this many alternatives."""
    grammar: str | None = None
    """A grammar in llguidance's Lark syntax, which the whole answer must follow."""
    lora: "Adapter | VllmAdapter | None" = None
    """The LoRAs that the model has for this answer, in the form that the stage's engine takes."""
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    """The other fields of the model's generation config that affect which tokens are drawn."""


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A Prompt is the embedded engine's input: tokens, with optional embeddings and positions.

    Only an engine that runs a `Backbone` reads the tensors, which may be on any device. Two prompts
    share cached blocks only as far as all of their inputs are the same.
    """

    tokens: Sequence[int]
    """A token for each position. `repetition_penalty` counts them, apart from negative ones."""
    cache_salt: str | None = None
    """Prompts with different salts share no cached blocks."""
    embeddings: Tensor | None = None
    """[rows, width]: the inputs that replace those tokens' embeddings."""
    rows: Sequence[int] | None = None
    """The positions that `embeddings` are for, ascending. None means all of them."""
    deepstack: Tensor | None = None
    """[rows, layers, width]: features that are added to the output of each of the first layers."""
    positions: Tensor | None = None
    """[3, tokens], for multimodal rope. The answer's positions count on from the last."""
    wants_hidden: bool = False
    """Whether each delivery comes with hidden states."""
    is_fed: bool = False
    """Whether, after each token but the last, the sequence waits for `SequenceHandle.feed` to give
    its next input. Other sequences go on meanwhile. It cannot be replayed, whatever the stage's
    `replayable` says."""
    model_inputs: Mapping[str, Any] | None = None
    """A processor's whole output, which the engine on transformers' own cache gives the model."""


class SequenceHandle(NamedTuple):
    """A SequenceHandle lets a caller abort a running sequence, or feed it its next input."""

    abort: Callable[[], None]
    feed: Callable[[Tensor], None]
    """Gives the next input, [width]. Any thread may call it, once for each token delivered."""


class StepLogprobs(NamedTuple):
    """StepLogprobs are log-probabilities from the model's own logits at one place of an answer."""

    chosen: float
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens, each with its log-probability, the likeliest first."""


class TokenDelivery(NamedTuple):
    """An engine sends one of these whenever a sequence has generated more tokens."""

    ids: tuple[int, ...]
    """The tokens since the last delivery. A stop token is delivered too."""
    finish_reason: str | None = None
    """On the last delivery, it is "stop" or "length"."""
    cached: int = 0
    """How many of the prompt's tokens came from the prefix cache, on the last delivery."""
    hidden: Tensor | None = None
    """If wanted: [rows, width] on the engine's device, from the backbone's `hidden_layer`. The
    first delivery has the whole prompt's, cached or not. Each later one has a row for the token
    before its own. So the last row is always that of the position that gave this token."""
    logprobs: tuple[StepLogprobs, ...] = ()
    """If wanted: one for each of `ids`."""


Deliver = Callable[[TokenDelivery | BaseException], None]
"""Receives a sequence's tokens, on the engine's thread. It must not block. An exception is the
last delivery."""


class NotReplayableError(OmniError):
    """A request was preempted, on a stage that may not compute its tokens again."""

    def __init__(self) -> None:
        super().__init__(
            "The KV cache ran out, and this stage cannot replay a request (`replayable: false`), "
            "so this one was stopped. Raise `kv_cache_memory_bytes`, or lower `max_num_seqs`."
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # By default, unpickling would pass the message to `__init__`.


class Engine(Protocol):
    """An Engine generates tokens for many requests at once. Any thread may call it.

    It is built from a `StageConfig`, the model's folder and a `Selector`.
    """

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        deliver: Deliver,
        cache_salt: str | None = None,
    ) -> Callable[[], None]:
        """Starts an answer, and returns the function that aborts it.

        That function may be called more than once, and after the answer has ended. Prompts with
        different values of `cache_salt` share no cached prefix.
        """

    @property
    def alive(self) -> bool:
        """Returns whether it can still serve requests."""

    def effective(self) -> Mapping[str, Any]:
        """Returns the settings that the running engine really has.

        The keys are "engine", "dtype", "max_model_len", "max_num_seqs", "max_num_batched_tokens",
        "enable_prefix_caching", "enable_chunked_prefill", "enforce_eager", "tensor_parallel_size",
        "kv_cache_memory_bytes" and "replayable".
        """

    @property
    def components(self) -> dict[str, Any]:
        """Returns the torch models that it runs in this process, by name."""
        return {}

    @property
    def cause_of_death(self) -> str | None:
        """Returns why it can serve no more requests, if that is so and it knows why."""
        return None

    def explain(self) -> list[str]:
        """Returns lines for `explain`, on how it runs the model."""
        return []

    def sleep(self, stage: object) -> Callable[[], None] | None:
        """Frees what it and its `stage` hold on the device, and returns what wakes them.

        An engine that cannot do so returns None.
        """
        return None

    def close(self) -> None:
        """Stops the engine, and waits until it has stopped."""
