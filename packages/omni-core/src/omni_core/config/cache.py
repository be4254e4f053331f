"""Reads which of diffusers' step caches is wanted, and declares the options of each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from omni_core.config.table import SettingError
from omni_core.config.validation import Form, builtin, must_be
from omni_core.config.values import read_mapping
from omni_core.plugin.errors import InputError, unknown

ATTENTION_KINDS = ("spatial", "temporal", "cross")
_MAX_STEPS = 10_000


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(error) from None
    return pattern


def _ascends(timesteps: list[float]) -> list[float]:
    if len(timesteps) != 2 or timesteps[0] >= timesteps[1]:
        raise ValueError("these are not two timesteps in order")
    return timesteps


_Pattern = Annotated[str, AfterValidator(_compiles)]
_TimestepRange = Annotated[list[float], AfterValidator(_ascends)]


def _whole_number(low: int, high: int = _MAX_STEPS) -> Any:
    return must_be(f"a whole number from {low} to {high}", ge=low, le=high)


def _patterns() -> Any:
    return must_be("a list of regular expressions", min_length=1)


def _timestep_range() -> Any:
    return must_be("two timesteps, the lower first")


# The options' names are diffusers' own, and so are the defaults of those that are left out.
class _ThresholdOptions(Form):
    threshold: float = must_be("a number, 0 or more", ge=0)


class _MagOptions(_ThresholdOptions):
    max_skip_steps: int = _whole_number(1)
    retention_ratio: float = must_be("a number from 0 to below 1", ge=0, lt=1)
    mag_ratios: list[Annotated[float, Field(gt=0)]] = must_be(
        "a list of numbers above 0", min_length=1
    )


class _BroadcastOptions(Form):
    spatial_attention_block_skip_range: int = _whole_number(2)
    spatial_attention_timestep_skip_range: _TimestepRange = _timestep_range()
    spatial_attention_block_identifiers: list[_Pattern] = _patterns()
    temporal_attention_block_skip_range: int = _whole_number(2)
    temporal_attention_timestep_skip_range: _TimestepRange = _timestep_range()
    temporal_attention_block_identifiers: list[_Pattern] = _patterns()
    cross_attention_block_skip_range: int = _whole_number(2)
    cross_attention_timestep_skip_range: _TimestepRange = _timestep_range()
    cross_attention_block_identifiers: list[_Pattern] = _patterns()


class _SeaOptions(_ThresholdOptions):
    residual_order: int = _whole_number(0, 1)
    retention_steps: int = _whole_number(0)
    cache_end_steps: int = _whole_number(0)
    max_consecutive_cached: int = _whole_number(0)
    power_exp: float = must_be("a number above 0", gt=0)


class _TaylorOptions(Form):
    cache_interval: int = _whole_number(2)
    disable_cache_before_step: int = _whole_number(1)  # The first has nothing to predict from.
    disable_cache_after_step: int = _whole_number(1)
    max_order: int = _whole_number(0, 16)
    taylor_factors_dtype: Literal["bfloat16", "float16", "float32"] = must_be("a dtype")
    skip_predict_identifiers: list[_Pattern] = _patterns()
    cache_identifiers: list[_Pattern] = _patterns()
    use_lite_mode: bool = must_be("true or false")


OPTIONS_BY_CACHE: dict[str, type[Form]] = {
    "first_block_cache": _ThresholdOptions,
    "mag_cache": _MagOptions,
    "pyramid_attention_broadcast": _BroadcastOptions,
    "sea_cache": _SeaOptions,
    "taylorseer_cache": _TaylorOptions,
    "text_kv_cache": Form,
}
"""By the name of a step cache, the options that it takes."""

_FROM_EACH_REQUEST = ("num_inference_steps", "current_timestep_callback")
_NOT_OFFERED = {
    "tea_cache": ("diffusers does not have it", "first_block_cache"),
    "cache_dit": ("diffusers does not have it", "first_block_cache"),
    "step_cache": ("diffusers does not have it", "first_block_cache"),
    "faster_cache": (
        "it is right only if both guidance passes share a batch",
        "pyramid_attention_broadcast",
    ),
}
"""By name, why a cache is not offered, and the nearest one that is."""


@dataclass(frozen=True)
class StepCache:
    """A StepCache is the resolved setting: which cache skips work between steps, and how."""

    backend: str
    options: Mapping[str, object] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        # Tuples, arrays and tensors become lists, so that equal options compare equal.
        options = {
            name: builtin(value) for name, value in self.options.items() if value is not None
        }
        object.__setattr__(self, "options", options)


def parse_cache(value: object, config: object = None) -> StepCache | None:
    """Returns the step cache that a name or a mapping asks for. `config` overrides options."""
    backend, options = value, {}
    if isinstance(value, StepCache):
        backend, options = value.backend, dict(value.options)
    elif isinstance(value, Mapping):
        options = dict(value)
        backend = options.pop("backend", None)
    if config is not None:
        options.update(read_mapping("cache_config", config, None, '{"threshold": 0.1}'))

    if backend is None or backend is False or (isinstance(backend, str) and backend == "none"):
        if options:
            raise InputError(
                f"The cache options {', '.join(map(str, options))} have no backend. Leave them "
                f"out, or name one with `--cache-backend`: {', '.join(OPTIONS_BY_CACHE)}."
            )
        return None
    name = _offered_backend(backend)
    if name == "mag_cache":
        _drop_mag_prefixes(options)
    return StepCache(name, options)


def _drop_mag_prefixes(options: dict[str, object]) -> None:
    """Renames options from vLLM-Omni's spellings, such as `mag_threshold`, to diffusers'."""
    for name in ("threshold", "max_skip_steps", "retention_ratio"):
        value = options.pop(f"mag_{name}", None)
        if value is not None and options.setdefault(name, value) != value:
            raise SettingError(f"`{name}` and `mag_{name}` disagree. Give only one of them.", name)


def _offered_backend(name: object) -> str:
    if isinstance(name, str) and name in _NOT_OFFERED:
        reason, nearest = _NOT_OFFERED[name]
        raise InputError(
            f"The cache backend {name!r} is not offered: {reason}. The nearest is {nearest!r}."
        )
    if not isinstance(name, str) or name not in OPTIONS_BY_CACHE:
        raise unknown("cache backend", name, [*OPTIONS_BY_CACHE, "none"])
    return name


def check_options(cache: StepCache) -> None:
    """Refuses an option that the cache does not take, or whose value is not allowed."""
    form = OPTIONS_BY_CACHE[_offered_backend(cache.backend)]
    for name in cache.options:
        if name in _FROM_EACH_REQUEST:
            raise SettingError(f"The cache takes `{name}` from each request. Leave it out.", name)
        if not form.model_fields:
            raise SettingError(f"{cache.backend} takes no options. Leave `{name}` out.", name)
    form.parse(cache.options, f"{cache.backend} option", f"{cache.backend}'s")


def broadcast_kinds(cache: StepCache) -> list[str]:
    """Returns the kinds of attention whose outputs pyramid attention broadcast is told to reuse."""
    return [
        kind for kind in ATTENTION_KINDS if f"{kind}_attention_block_skip_range" in cache.options
    ]


def cached_tensor_count(cache: StepCache, blocks: int) -> int:
    """Returns about how many tensors of the hidden states' size are kept for one guidance pass."""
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
