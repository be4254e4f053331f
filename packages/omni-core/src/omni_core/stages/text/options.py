"""Turns a text request's options into what the engine and the chat template are given."""

import re
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from omni_core.api import InputError
from omni_core.options.checks import text, whole_number
from omni_core.options.text import TextOptions
from omni_core.stages.text.answers.history import read_calls
from omni_core.stages.text.engine import Sampling

_GREEDY_BELOW = 1e-5


def sampling_of(
    options: TextOptions, *, seed: int, room: int, end_tokens: frozenset[int], vocabulary: int
) -> Sampling:
    """Returns the engine's sampling parameters for a request.

    Args:
        options: The request's, with the model's defaults filled in.
        seed: The seed of the first sample.
        room: How many tokens fit after the prompt.
        end_tokens: The model's own end-of-text tokens.
        vocabulary: How many tokens the model has.
    """
    if options.top_logprobs and not options.logprobs:
        raise InputError("`top_logprobs` needs `logprobs`. Turn that on too.")
    max_tokens = min(options.max_tokens or room, room)
    stop_tokens = frozenset(
        whole_number("stop_token_ids", token, 0, vocabulary - 1)
        for token in options.stop_token_ids or ()
    )
    return Sampling(
        seed=seed,
        max_tokens=max_tokens,
        min_tokens=min(options.min_tokens, max_tokens),
        temperature=0 if options.temperature < _GREEDY_BELOW else options.temperature,
        top_k=max(options.top_k, 0),
        top_p=options.top_p,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        stop_token_ids=stop_tokens if options.ignore_eos else stop_tokens | end_tokens,
        logit_bias={
            _biased_token(token, vocabulary): bias
            for token, bias in (options.logit_bias or {}).items()
        },
        logprobs=min(options.top_logprobs, vocabulary) if options.logprobs else None,
    )


def _biased_token(key: object, vocabulary: int) -> int:
    """JSON's keys can only be text, so a token id may come as its digits."""
    if isinstance(key, str) and re.fullmatch(r"[0-9]{1,10}", key):
        key = int(key)
    if isinstance(key, bool) or not isinstance(key, Integral) or not 0 <= int(key) < vocabulary:
        raise InputError(
            f"Each key of `logit_bias` must be a token id from 0 to {vocabulary - 1}, and "
            f"{key!r:.50} is not. Use this model's own tokenizer."
        )
    return int(key)


def messages_of(
    options: TextOptions, read_part: Callable[[Any], object] | None = None
) -> list[dict[str, Any]]:
    """Returns the earlier turns of a chat, as a chat template reads them.

    Content that is a list of text parts is joined. If a list has other parts, such as pictures,
    each of its parts goes through `read_part`.
    """
    messages = []
    for message in options.messages or ():
        if not isinstance(message.get("role"), str):
            raise InputError('Each of `messages` must be like {"role": "user", "content": "Hi"}.')
        turn = {name: value for name, value in message.items() if value is not None}
        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = read_calls(calls)
        if calls or turn.get("reasoning_content"):
            turn.setdefault("content", "")
        for name in turn.keys() & {"reasoning_content", "tool_call_id"}:
            text(name, turn[name])
        messages.append(turn | {"content": _read_content(turn.get("content"), read_part)})
    return messages


def _read_content(content: object, read_part: Callable[[Any], object] | None) -> object:
    if not isinstance(content, list):
        return text("content", content)
    if all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        return text("content", "\n".join(text("content", part.get("text")) for part in content))
    if read_part is None:
        raise InputError("This model reads only text. Leave the other content out.")
    return [read_part(part) for part in content]
