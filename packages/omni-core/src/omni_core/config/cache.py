"""Which of diffusers' step caches is wanted, and the options that each one takes."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from omni_core.plugin.errors import InputError, unknown

ATTENTION_KINDS = ("spatial", "temporal", "cross")

_Rule = tuple[str, Callable[[Any], bool]]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _is_pattern(value: Any) -> bool:
    try:
        re.compile(value)
    except (re.error, TypeError):
        return False
    return isinstance(value, str)


def _is_list(value: object, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(accepts, value))


def _whole(low: int, high: int = 10_000) -> _Rule:
    return f"a whole number from {low} to {high}", lambda x: type(x) is int and low <= x <= high


_THRESHOLD: _Rule = "a number, 0 or more", lambda x: _is_number(x) and x >= 0
_POSITIVE: _Rule = "a number above 0", lambda x: _is_number(x) and x > 0
_PATTERNS: _Rule = "a list of regular expressions", lambda x: _is_list(x, _is_pattern)
_TIMESTEPS: _Rule = (
    "two timesteps, the lower first",
    lambda x: _is_list(x, _is_number) and len(x) == 2 and x[0] < x[1],
)
_DTYPES = ("bfloat16", "float16", "float32")

# The names are diffusers' own. Those that depend on the request are filled in, and so are absent.
OPTIONS: dict[str, dict[str, _Rule]] = {
    "first_block_cache": {"threshold": _THRESHOLD},
    "mag_cache": {
        "threshold": _THRESHOLD,
        "max_skip_steps": _whole(1),
        "retention_ratio": ("a number from 0 to below 1", lambda x: _is_number(x) and 0 <= x < 1),
        "mag_ratios": ("a list of numbers above 0", lambda x: _is_list(x, _POSITIVE[1])),
    },
    "pyramid_attention_broadcast": {
        f"{kind}_attention_{name}": rule
        for kind in ATTENTION_KINDS
        for name, rule in [
            ("block_skip_range", _whole(2)),
            ("timestep_skip_range", _TIMESTEPS),
            ("block_identifiers", _PATTERNS),
        ]
    },
    "sea_cache": {
        "threshold": _THRESHOLD,
        "residual_order": _whole(0, 1),
        "retention_steps": _whole(0),
        "cache_end_steps": _whole(0),
        "max_consecutive_cached": _whole(0),
        "power_exp": _POSITIVE,
    },
    "taylorseer_cache": {
        "cache_interval": _whole(2),
        "disable_cache_before_step": _whole(1),  # The first step has nothing to predict from.
        "disable_cache_after_step": _whole(1),
        "max_order": _whole(0, 16),
        "taylor_factors_dtype": (f"one of {', '.join(_DTYPES)}", lambda x: x in _DTYPES),
        "skip_predict_identifiers": _PATTERNS,
        "cache_identifiers": _PATTERNS,
        "use_lite_mode": ("true or false", lambda x: isinstance(x, bool)),
    },
    "text_kv_cache": {},
}
_NOT_OFFERED = {
    "tea_cache": ("diffusers does not have it", "first_block_cache"),
    "cache_dit": ("diffusers does not have it", "first_block_cache"),
    "step_cache": ("diffusers does not have it", "first_block_cache"),
    "faster_cache": (
        "it is right only if both guidance passes share a batch",
        "pyramid_attention_broadcast",
    ),
}


@dataclass(frozen=True)
class StepCache:
    backend: str
    options: Mapping[str, object] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        options = {name: _plain(value) for name, value in self.options.items() if value is not None}
        object.__setattr__(self, "options", options)


def _plain(value: Any) -> object:
    """One spelling for tuples, arrays and tensors, so that equal options compare equal."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def parse_cache(value: object, config: object = None) -> StepCache | None:
    """Options in `config` take precedence over those in `value`."""
    if isinstance(config, str):
        try:
            config = json.loads(config)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f'`cache_config` is not JSON ({error}). Write it like {{"threshold": 0.1}}.'
            ) from None
    if config is not None and not isinstance(config, Mapping):
        raise InputError(f'`cache_config` must be like {{"threshold": 0.1}}, not {config!r}.')
    options: dict[str, object] = {}
    if isinstance(value, StepCache):
        options = dict(value.options)
        value = value.backend
    elif isinstance(value, Mapping):
        options = dict(value)
        value = options.pop("backend", None)
    options.update(config or {})
    if value is None or value is False or (isinstance(value, str) and value == "none"):
        if options:
            raise InputError(
                f"The cache options {', '.join(map(str, options))} have no backend. Leave them "
                f"out, or name one with `--cache-backend`: {', '.join(OPTIONS)}."
            )
        return None
    if value == "mag_cache":
        for name in ("threshold", "max_skip_steps", "retention_ratio"):
            given = options.pop(f"mag_{name}", None)  # vLLM-Omni's spelling.
            if given is not None and options.setdefault(name, given) != given:
                raise InputError(f"`{name}` and `mag_{name}` disagree. Give only one of them.")
    return StepCache(_backend(value), options)


def _backend(name: object) -> str:
    if isinstance(name, str) and name in _NOT_OFFERED:
        reason, nearest = _NOT_OFFERED[name]
        raise InputError(
            f"The cache backend {name!r} is not offered: {reason}. The nearest is {nearest!r}."
        )
    if not isinstance(name, str) or name not in OPTIONS:
        raise unknown("cache backend", name, [*OPTIONS, "none"])
    return name


def check_options(cache: StepCache) -> None:
    rules = OPTIONS[_backend(cache.backend)]
    for name, value in cache.options.items():
        if name in ("num_inference_steps", "current_timestep_callback"):
            raise InputError(f"The cache takes `{name}` from each request. Leave it out.")
        if not rules:
            raise InputError(f"{cache.backend} takes no options. Leave `{name}` out.")
        if name not in rules:
            raise unknown(f"{cache.backend} option", name, rules)
        wanted, accepts = rules[name]
        if not accepts(value):
            raise InputError(f"{cache.backend}'s `{name}` must be {wanted}, not {value!r}.")


def broadcast_kinds(cache: StepCache) -> list[str]:
    return [k for k in ATTENTION_KINDS if f"{k}_attention_block_skip_range" in cache.options]


def held_copies(cache: StepCache, blocks: int) -> int:
    """About how many tensors of the hidden states' size are kept for one guidance pass."""
    options: Any = cache.options
    layers = blocks * len(options.get("cache_identifiers", ["attention"]))
    if options.get("use_lite_mode"):
        layers = 1
    copies: dict[str, int] = {
        "first_block_cache": 3,
        "mag_cache": 2,
        "pyramid_attention_broadcast": blocks * (len(broadcast_kinds(cache)) or 1),
        "sea_cache": options.get("residual_order", 1) + 2,
        "taylorseer_cache": layers * (options.get("max_order", 1) + 1),
        "text_kv_cache": blocks,  # Keys and values, of a prompt half as long as the picture.
    }
    return copies[cache.backend]
