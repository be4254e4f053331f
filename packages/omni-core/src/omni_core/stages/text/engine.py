"""What the text stage asks of an engine. Templates, text and stop strings are the stage's work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from omni_core.api import OmniError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Checked, and with the model's defaults filled in."""

    seed: int
    max_tokens: int
    """It fits in `max_model_len` after the prompt."""
    min_tokens: int = 0
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_token_ids: frozenset[int] = frozenset()
    """The only tokens that end it: the model's own are among them unless they are to be ignored."""
    suppressed: tuple[int, ...] = ()
    """Never drawn."""
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    """The model's fields that change the tokens, beyond those above. The engine honours them."""


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """More than tokens, for an embedded engine that was handed a `Backbone`. Tensors may be on any
    device. Prompts share cached blocks only as far as all of this is the same."""

    tokens: Sequence[int]
    """One for each position. `repetition_penalty` counts them, apart from negative ones."""
    cache_salt: str | None = None
    """Prompts with different mm_hashes share no blocks."""
    embeddings: Tensor | None = None
    """[rows, width]: the input, in place of those tokens' own."""
    rows: Sequence[int] | None = None
    """The positions that `embeddings` are for, ascending. None is all of them."""
    deepstack: Tensor | None = None
    """[rows, layers, width]: added to the output of each of the first layers."""
    positions: Tensor | None = None
    """[3, tokens], for multimodal rope. The answer counts on from the last."""
    wants_hidden: bool = False
    is_fed: bool = False
    """After each token but the last, it sits out until `Running.feed` gives its next input. Other
    sequences go on. It cannot be replayed, whatever the stage's `replayable` says."""


class Running(NamedTuple):
    abort: Callable[[], None]
    feed: Callable[[Tensor], None]
    """Takes the next input, [width]. Any thread may call it, once for each token delivered."""


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    """New since the last delivery. A stop token is delivered too."""
    finish_reason: str | None = None
    """"stop" or "length", on the last delivery."""
    cached: int = 0
    """How many of the prompt's tokens came from the prefix cache, on the last delivery."""
    hidden: Tensor | None = None
    """If wanted: [rows, width] on the engine's device, from the backbone's `hidden_layer`. The
    first delivery has the whole prompt's, cached or not. Each later one has a row for the token
    before its own. So the last row is always that of the position that gave this token."""


Deliver = Callable[[Tokens | BaseException], None]
"""Called on the engine's thread, and does not block. An exception is the last delivery."""


class NotReplayableError(OmniError):
    def __init__(self) -> None:
        super().__init__(
            "The KV cache ran out, and this stage cannot replay a request (`replayable: false`), "
            "so this one was stopped. Raise `kv_cache_memory_bytes`, or lower `max_num_seqs`."
        )


class Engine(Protocol):
    """Built from a `StageConfig`, the model's folder and a `Selector`. Any thread may call it."""

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        deliver: Deliver,
        cache_salt: str | None = None,
    ) -> Callable[[], None]:
        """Returns what aborts it, which may be called more than once, and after the end.

        Prompts with different values of `cache_salt` share no cached prefix.
        """

    @property
    def alive(self) -> bool:
        """Whether it can still serve requests."""

    def effective(self) -> Mapping[str, Any]:
        """Read from the running engine. It has "engine", "dtype", "max_model_len", "max_num_seqs",
        "max_num_batched_tokens", "enable_prefix_caching", "enable_chunked_prefill",
        "enforce_eager", "tensor_parallel_size", "kv_cache_memory_bytes" and "replayable"."""

    def close(self) -> None: ...
