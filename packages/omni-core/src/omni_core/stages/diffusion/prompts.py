"""Makes sure that some text encoder reads each prompt to its end.

Pipelines cut a long prompt when they tokenize it, each at its own length and after its own
template. So the instance's tokenizers are watched, and what they did is compared with the request.
"""

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from omni_core.api import InputError
from omni_core.internals import pipeline_source
from omni_core.internals.tokenizer_hooks import Encode, wrap_encoding
from omni_core.stages.diffusion import traits
from omni_core.stages.diffusion.signature import parameters_of

LENGTH_OPTION = "max_sequence_length"


class PromptTooLongError(InputError):
    """No text encoder would read the end of a prompt."""


@dataclass(frozen=True)
class Tokenization:
    """A Tokenization records one text that a pipeline gave to one of its tokenizers."""

    tokenizer_id: int
    text: str
    tokens: int
    limit: int | None
    """The length that it was truncated to, or None if the tokenizer was not asked to truncate."""


class _StopEncodingError(Exception):
    """Ends a trial of `encode_prompt` before it reaches the text encoder."""


_listener: ContextVar[Callable[[list[Tokenization]], None] | None] = ContextVar(
    "tokenization_listener", default=None
)


def tokenizers_of(pipeline: Any) -> list[Any]:
    """Returns its text tokenizers, including those inside processors."""
    from transformers import PreTrainedTokenizerBase

    tokenizers = {}
    for component in pipeline.components.values():
        tokenizer = getattr(component, "tokenizer", component)
        if isinstance(tokenizer, PreTrainedTokenizerBase):
            tokenizers[id(tokenizer)] = tokenizer
    return list(tokenizers.values())


def watch_tokenizers(pipeline: Any) -> None:
    """Lets `reading_whole` and `check_before_running` see what the pipeline tokenizes."""
    for tokenizer in tokenizers_of(pipeline):
        wrap_encoding(tokenizer, partial(_reporting_to_listener, id(tokenizer)))


def _reporting_to_listener(tokenizer_id: int, stock: Encode) -> Encode:
    """Returns an encoding method that first tells the current listener what it has been given."""
    # Truncation is a state of the tokenizer, and requests are checked while another one runs.
    lock = threading.RLock()

    def describe(text: str, options: Mapping[str, Any]) -> Tokenization:
        special = options.get("add_special_tokens", True)
        tokens = len(stock(text, add_special_tokens=special, verbose=False)["input_ids"])
        truncates = options.get("truncation_strategy", "do_not_truncate") != "do_not_truncate"
        limit = options.get("max_length") if truncates else None
        return Tokenization(tokenizer_id, text, tokens, limit)

    def encode(text: Any, *args: Any, **options: Any) -> Any:
        with lock:
            if listener := _listener.get():
                texts = text if isinstance(text, list | tuple) else [text]
                listener([describe(item, options) for item in texts if isinstance(item, str)])
            return stock(text, *args, **options)

    return encode


@contextmanager
def _listening(listener: Callable[[list[Tokenization]], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def reading_whole(pipeline: Any, arguments: Mapping[str, Any]) -> Iterator[Callable[[], None]]:
    """Refuses, by the end of the block, a prompt whose end the pipeline did not read.

    It yields a function that makes the check sooner, to be called once all prompts are encoded.
    """
    _check_sliced_ids(pipeline, arguments)
    seen: list[Tokenization] = []
    has_one_tokenizer = len(tokenizers_of(pipeline)) == 1

    def check() -> None:
        _check_read_whole(pipeline, arguments, seen)

    def record(tokenizations: list[Tokenization]) -> None:
        seen.extend(tokenizations)
        if has_one_tokenizer:  # No other can make up for what it cuts.
            check()

    with _listening(record):
        yield check
    check()


def texts_of(arguments: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Returns the name and the text of each prompt, among the arguments, that is not blank."""
    texts = []
    for name, value in arguments.items():
        if not re.search("prompt|lyrics|text", name):
            continue
        items = value if isinstance(value, list) else [value]
        texts += [(name, item) for item in items if isinstance(item, str) and item.strip()]
    return texts


def _check_read_whole(
    pipeline: Any, arguments: Mapping[str, Any], seen: list[Tokenization]
) -> None:
    """Refuses a text of the request that one tokenizer cut, unless another took all of it."""
    truncated = [entry for entry in seen if _overflow(pipeline, arguments, entry)]
    # Pipelines tokenize a text again without truncation, only to warn of what they have dropped.
    truncated_keys = {(entry.tokenizer_id, entry.text) for entry in truncated}
    whole = [entry for entry in seen if (entry.tokenizer_id, entry.text) not in truncated_keys]
    for entry in sorted(truncated, key=lambda entry: entry.limit or 0, reverse=True):
        if _is_read_by_another(entry, whole):
            continue
        # A text that the request did not give, such as a default negative prompt, may be cut.
        name = _argument_within(entry.text, arguments)
        overflow = _overflow(pipeline, arguments, entry)
        if name and overflow:
            tokens, limit = overflow
            raise too_long(name, tokens, limit, _other_remedy(pipeline, arguments, limit))


def _is_read_by_another(truncated: Tokenization, whole: list[Tokenization]) -> bool:
    return any(
        other.tokenizer_id != truncated.tokenizer_id and truncated.text in other.text
        for other in whole
    )


def _check_sliced_ids(pipeline: Any, arguments: Mapping[str, Any]) -> None:
    """Refuses a text that the pipeline would cut after its tokenizer has returned all of it."""
    # A language model that rewrites the prompt reads it whole, and writes no more than fits.
    is_rewritten = _with_defaults(pipeline, arguments).get("enable_prompt_rewrite")
    for name, text in texts_of(arguments):
        if name == "prompt" and is_rewritten:
            continue
        tokens = traits.tokens_before_slice(pipeline, text)
        if tokens is not None and tokens > pipeline.tokenizer_max_length:
            raise too_long(name, tokens, pipeline.tokenizer_max_length)


def check_before_running(pipeline: Any, arguments: Mapping[str, Any]) -> None:
    """Refuses a long prompt without running a model, if the pipeline has just one tokenizer.

    With several, what the later ones read shows only once the first encoder has run.
    """
    _check_sliced_ids(pipeline, arguments)
    if len(tokenizers_of(pipeline)) != 1 or not hasattr(pipeline, "encode_prompt"):
        return
    arguments = with_longest_length(pipeline, arguments) or arguments
    values = _with_defaults(pipeline, arguments)
    accepted = inspect.signature(pipeline.encode_prompt).parameters.keys() - {"image"}
    seen: list[Tokenization] = []

    def stop(tokenizations: list[Tokenization]) -> None:
        seen.extend(tokenizations)
        raise _StopEncodingError

    for name in ("prompt", "negative_prompt"):
        if isinstance(arguments.get(name), str):
            trial = {key: value for key, value in values.items() if key in accepted}
            trial["prompt"] = arguments[name]
            # If the trial fails in another way, the real run still checks the prompt.
            with _listening(stop), suppress(Exception):
                pipeline.encode_prompt(**trial)
    _check_read_whole(pipeline, arguments, seen)


def with_longest_length(pipeline: Any, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the arguments with the longest `max_sequence_length` that the pipeline takes.

    It returns None if that is no more than its default, or the request has chosen a length.
    """
    default = _with_defaults(pipeline, {}).get(LENGTH_OPTION)
    longest = pipeline_source.max_sequence_length(pipeline.__class__)
    if LENGTH_OPTION in arguments or not isinstance(default, int) or (longest or 0) <= default:
        return None
    return {**arguments, LENGTH_OPTION: longest}


def too_long(name: str, tokens: int, limit: int, other_remedy: str = "") -> PromptTooLongError:
    """Returns the error for a long prompt. It never quotes the text, since errors are logged."""
    return PromptTooLongError(
        f"`{name}` comes to {tokens} tokens, and this model reads only {limit}, so some of it "
        f"would be dropped. Shorten it{other_remedy}."
    )


def _overflow(
    pipeline: Any, arguments: Mapping[str, Any], entry: Tokenization
) -> tuple[int, int] | None:
    """Returns the text's length in tokens and the limit, if it is over the limit."""
    template_tokens = traits.template_tokens_before_slice(pipeline, entry.text)
    uncounted = template_tokens or 0
    limits = []
    if entry.limit is not None:
        limits.append(entry.limit - uncounted)
    if template_tokens is not None:
        slice_length = _with_defaults(pipeline, arguments).get(LENGTH_OPTION)
        if slice_length:
            limits.append(slice_length)
    tokens = entry.tokens - uncounted
    if limits and tokens > min(limits):
        return tokens, min(limits)
    return None


def _argument_within(tokenized: str, arguments: Mapping[str, Any]) -> str | None:
    """Returns the name of the argument that a tokenized text came from.

    Pipelines clean texts and put them in templates, so it is the longest argument that has most of
    its words there.
    """
    present = set(_words(tokenized))
    for name, text in sorted(texts_of(arguments), key=lambda pair: len(pair[1]), reverse=True):
        words = _words(text)
        if not words or sum(word in present for word in words) > len(words) / 2:
            return name
    return None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _other_remedy(pipeline: Any, arguments: Mapping[str, Any], limit: int) -> str:
    length = _with_defaults(pipeline, arguments).get(LENGTH_OPTION)
    if length == limit and length != pipeline_source.max_sequence_length(pipeline.__class__):
        return f", or raise `{LENGTH_OPTION}` if the model was trained for more"
    return ""


def _with_defaults(pipeline: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    parameters = parameters_of(pipeline).values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }
    return {**defaults, **arguments}
