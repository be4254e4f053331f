"""Decides how large the embedded engine's KV cache is."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from omni_core.api import CacheLayout, InputError, Platform
from omni_core.config.deploy.resolved import CACHE_SHARE, MEMORY_SHARE
from omni_core.config.values import byte_count, format_bytes
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.planning.decoding_memory import DEFAULT_CONTEXT_LENGTH, DecoderShape, context_length
from omni_core.planning.margin import margin
from omni_core.planning.shares import unshared_cache_room
from omni_core.stages.text.loading import longest_sequence
from omni_core.stages.text.memory import LEAST_CACHE_TOKENS, embedded_step_bytes
from omni_core.weights.memory.free import free_on_device

_MAX_SHARE_OF_FREE_MEMORY = 0.9


class _CachedModel(NamedTuple):
    """Holds what the size of a model's cache depends on, on either engine."""

    module: Any
    platform: Platform
    dtype: torch.dtype
    token_bytes: int
    ranks: int = 1
    attends_with_reference: bool = False


class UnpagedCacheSize(NamedTuple):
    """An UnpagedCacheSize bounds the caches of the unpaged engine's sequences."""

    cache_bytes: int
    """What they may take together."""
    token_bytes: int
    """An estimate of what one token takes. It is 0 for a recurrent model."""
    max_model_len: int


def size_cache(decoder: Decoder, keys: Mapping[str, Any], max_num_seqs: int) -> tuple[int, int]:
    """Returns the number of blocks in the KV cache, and the longest sequence that may run."""
    block_tokens = decoder.layout.block_tokens
    max_model_len = _checked_length(keys, longest_sequence(decoder))
    sequence_bytes = math.ceil(max_model_len / block_tokens) * decoder.block_bytes
    model = _CachedModel(
        decoder.model,
        decoder.selector.platform,
        decoder.dtype,
        decoder.block_bytes // block_tokens,
        decoder.division.ranks.size,
        decoder.attends_with_reference(),
    )
    cache_bytes = _cache_bytes(model, keys, sequence_bytes, sequence_bytes * max_num_seqs)
    # A length that nobody asked for shrinks to fit the cache.
    _check_room(cache_bytes, sequence_bytes if "max_model_len" in keys else decoder.block_bytes)
    blocks = int(cache_bytes // decoder.block_bytes)
    return blocks, min(max_model_len, blocks * block_tokens)


def size_unpaged_cache(
    model: Any, platform: Platform, dtype: torch.dtype, keys: Mapping[str, Any]
) -> UnpagedCacheSize:
    """Returns the bounds for a model that keeps a cache of its own for each sequence."""
    config = model.config.get_text_config()
    max_model_len = _checked_length(keys, context_length(config))
    token_bytes = DecoderShape.of(config).token_bytes(dtype.itemsize)
    sequence_bytes = max_model_len * token_bytes
    cached = _CachedModel(model, platform, dtype, token_bytes)
    # A config does not tell the size of recurrent states. Only what is in use takes memory.
    cache_bytes = _cache_bytes(cached, keys, sequence_bytes, wanted=sys.maxsize)
    least_tokens = max_model_len if "max_model_len" in keys else CacheLayout.block_tokens
    _check_room(cache_bytes, least_tokens * token_bytes)
    if token_bytes:
        max_model_len = min(max_model_len, cache_bytes // token_bytes)
    return UnpagedCacheSize(cache_bytes, token_bytes, max_model_len)


def _checked_length(keys: Mapping[str, Any], model_limit: int | None) -> int:
    max_model_len: int = keys.get("max_model_len", model_limit or DEFAULT_CONTEXT_LENGTH)
    if model_limit and max_model_len > model_limit:
        raise InputError(
            f"`max_model_len` is {max_model_len}. Lower it to this model's {model_limit}."
        )
    return max_model_len


def _check_room(cache_bytes: int, needed: int) -> None:
    if cache_bytes < needed:
        raise InputError(
            f"The KV cache has {format_bytes(max(cache_bytes, 0), True)}, and a sequence needs "
            f"{format_bytes(needed, True)}. Raise `kv_cache_memory_bytes` or lower `max_model_len`."
        )


def _cache_bytes(
    model: _CachedModel, keys: Mapping[str, Any], sequence_bytes: int, wanted: int
) -> int:
    """Returns the size of the KV cache, given what the longest sequence and a full batch need."""
    if "kv_cache_memory_bytes" in keys:
        return byte_count("kv_cache_memory_bytes", keys["kv_cache_memory_bytes"])
    platform = model.platform
    free_bytes = free_on_device(platform)
    on_cpu = platform.device_type == "cpu"

    usual_bytes = platform.decoding_sizes().cache_bytes
    if usual_bytes and (on_cpu or "gpu_memory_utilization" not in keys):
        wanted = min(wanted, max(usual_bytes, sequence_bytes))
    if on_cpu:
        return min(wanted, free_bytes // 2 // model.ranks)

    room = _room(model, keys, free_bytes)
    least = _least_bytes(model, keys, sequence_bytes, free_bytes)
    # The room rests on estimates, which must not stop a stage that could run.
    chosen = least if room < least else min(wanted, room)
    return min(chosen, _hard_limit(model, keys, free_bytes))


def _room(model: _CachedModel, keys: Mapping[str, Any], free_bytes: int) -> int:
    """Returns what is left for the cache on an accelerator, beside the weights and a step."""
    _, device_bytes = model.platform.memory()
    step_bytes = _step_bytes(model, keys, model.attends_with_reference)
    if "gpu_memory_utilization" in keys:
        return _utilization_after_weights(model, keys) - step_bytes
    if CACHE_SHARE in keys:
        # It was worked out without the device, which may have no kernel that was counted on.
        share_after_weights = keys[CACHE_SHARE] + _step_bytes(model, keys, None)
    elif MEMORY_SHARE in keys:
        share_after_weights = keys[MEMORY_SHARE] - _weight_bytes(model)
    else:
        return unshared_cache_room(free_bytes, device_bytes, step_bytes)
    free_after_margin = free_bytes - margin(device_bytes, is_accelerator=True)
    return int(min(share_after_weights, free_after_margin)) - step_bytes


def _least_bytes(
    model: _CachedModel, keys: Mapping[str, Any], sequence_bytes: int, free_bytes: int
) -> int:
    """Returns the smallest cache that is worth starting with."""
    if "max_model_len" in keys:
        return sequence_bytes
    return min(sequence_bytes, LEAST_CACHE_TOKENS * model.token_bytes, free_bytes // 2)


def _hard_limit(model: _CachedModel, keys: Mapping[str, Any], free_bytes: int) -> int:
    """Returns the size that the cache never exceeds, even if the stage then cannot start."""
    limit = int(_MAX_SHARE_OF_FREE_MEMORY * free_bytes)
    if "gpu_memory_utilization" in keys:
        return min(limit, _utilization_after_weights(model, keys))
    return limit


def _utilization_after_weights(model: _CachedModel, keys: Mapping[str, Any]) -> int:
    _, device_bytes = model.platform.memory()
    return int(device_bytes * keys["gpu_memory_utilization"]) - _weight_bytes(model)


def _weight_bytes(model: _CachedModel) -> int:
    return sum(parameter.nbytes for parameter in model.module.parameters())


def _step_bytes(model: _CachedModel, keys: Mapping[str, Any], with_reference: bool | None) -> int:
    """Returns the room to leave for a step, or 0 if the configuration has unusual names."""
    try:
        shape = DecoderShape.of(model.module.config.get_text_config())
    except (AttributeError, TypeError, ValueError):
        return 0
    platform = model.platform
    return embedded_step_bytes(shape, keys, platform, model.dtype, with_reference)
