"""Checks a text request's options, and fills in the model's defaults."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from omni_core.api import InputError
from omni_core.config.values import switch
from omni_core.options.checks import text, whole_number
from omni_core.stages.text.engine import Sampling

MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_MESSAGES = 4096
MAX_VARIABLES_LENGTH = 1_000_000
_GREEDY_BELOW = 1e-5
_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
OPTIONS = frozenset(
    {*_RANGES, "top_k", "max_tokens", "min_tokens", "messages"}
    | {"stop", "stop_token_ids", "ignore_eos", "detokenize", "chat_template_kwargs"}
    | {"skip_special_tokens", "include_stop_str_in_output", "reasoning_effort", "cache_salt"}
)


def sampling_of(
    options: Mapping[str, Any], seed: int, room: int, ends: frozenset[int], vocabulary: int
) -> Sampling:
    """`room` is how many tokens fit after the prompt, and `ends` are the model's stop tokens."""
    numbers: dict[str, Any] = {n: _number(n, options[n]) for n in _RANGES if n in options}
    if numbers["temperature"] < _GREEDY_BELOW:
        numbers["temperature"] = 0
    most = min(whole_number("max_tokens", options.get("max_tokens", room), 1, 2**31), room)
    ids = _list("stop_token_ids", options.get("stop_token_ids", []), MAX_STOPS)
    stops = frozenset(whole_number("stop_token_ids", own, 0, vocabulary - 1) for own in ids)
    return Sampling(
        seed=seed,
        max_tokens=most,
        min_tokens=min(whole_number("min_tokens", options.get("min_tokens", 0), 0, 2**31), most),
        top_k=max(whole_number("top_k", options.get("top_k", 0), -1, 2**31), 0),
        stop_token_ids=stops
        if switch("ignore_eos", options.get("ignore_eos", False))
        else stops | ends,
        **numbers,
    )


def stops_of(options: Mapping[str, Any]) -> list[str]:
    given = options.get("stop", [])
    stops = [given] if isinstance(given, str) else _list("stop", given, MAX_STOPS)
    if not all(0 < len(text("stop", stop)) <= MAX_STOP_LENGTH for stop in stops):
        raise InputError(f"Each `stop` must have 1 to {MAX_STOP_LENGTH} characters.")
    return stops


def cache_salt_of(options: Mapping[str, Any]) -> str | None:
    return text("cache_salt", options["cache_salt"]) if "cache_salt" in options else None


def template_variables_of(options: Mapping[str, Any]) -> Mapping[str, Any]:
    variables = options.get("chat_template_kwargs", {})
    if not isinstance(variables, Mapping) or variables.keys() & {"chat_template", "conversation"}:
        raise InputError("`chat_template_kwargs` must map the template's variables to values.")
    if len(repr(variables)) > MAX_VARIABLES_LENGTH:
        raise InputError(
            f"`chat_template_kwargs` has over {MAX_VARIABLES_LENGTH} characters. Shorten it."
        )
    return variables


def messages_of(
    options: Mapping[str, Any], read_part: Callable[[Any], object] | None = None
) -> list[dict[str, Any]]:
    """Content that is a list of text parts is joined. Any other list's go through `read_part`."""
    messages = []
    for message in _list("messages", options.get("messages", []), MAX_MESSAGES):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError('Each of `messages` must be like {"role": "user", "content": "Hi"}.')
        content = message.get("content")
        if isinstance(content, list):
            if not all(isinstance(p, Mapping) and p.get("type") == "text" for p in content):
                if read_part is None:
                    raise InputError("This model reads only text. Leave the other content out.")
                messages.append({**message, "content": list(map(read_part, content))})
                continue
            content = "\n".join(text("content", part.get("text")) for part in content)
        messages.append({**message, "content": text("content", content)})
    return messages


def _number(name: str, value: Any) -> float:
    low, high = _RANGES[name]
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high:
        raise InputError(f"`{name}` must be a number from {low} to {high}, not {value!r:.50}.")
    return number


def _list(name: str, value: object, most: int) -> list[Any]:
    if not isinstance(value, list | tuple) or len(value) > most:
        raise InputError(f"`{name}` must be a list of up to {most} items.")
    return list(value)
