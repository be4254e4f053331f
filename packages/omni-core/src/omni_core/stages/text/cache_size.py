"""Decides how large the embedded engine's KV cache is."""

import math
from collections.abc import Mapping
from typing import Any

from omni_core.api import InputError
from omni_core.config.deploy.resolved import CACHE_SHARE, MEMORY_SHARE
from omni_core.config.values import byte_count, format_bytes
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.planning.decoding_memory import DecoderShape
from omni_core.planning.margin import margin
from omni_core.planning.shares import unshared_cache_room
from omni_core.stages.text.loading import longest_sequence
from omni_core.stages.text.memory import LEAST_CACHE_TOKENS, embedded_step_bytes
from omni_core.weights.memory.free import free_on_device

_MAX_SHARE_OF_FREE_MEMORY = 0.9


def size_cache(decoder: Decoder, keys: Mapping[str, Any], max_num_seqs: int) -> tuple[int, int]:
    """Returns the number of blocks in the KV cache, and the longest sequence that may run."""
    model_limit = longest_sequence(decoder)
    max_model_len = keys.get("max_model_len", model_limit)
    if max_model_len > model_limit:
        raise InputError(
            f"`max_model_len` is {max_model_len}. Lower it to this model's {model_limit}."
        )
    sequence_bytes = math.ceil(max_model_len / decoder.layout.block_tokens) * decoder.block_bytes
    cache_bytes = _cache_bytes(decoder, keys, sequence_bytes, max_num_seqs)
    # A length that nobody asked for shrinks to fit the cache.
    needed = sequence_bytes if "max_model_len" in keys else decoder.block_bytes
    if cache_bytes < needed:
        raise InputError(
            f"The KV cache has {format_bytes(max(cache_bytes, 0), True)}, and a sequence needs "
            f"{format_bytes(needed, True)}. Raise `kv_cache_memory_bytes` or lower `max_model_len`."
        )
    blocks = int(cache_bytes // decoder.block_bytes)
    return blocks, min(max_model_len, blocks * decoder.layout.block_tokens)


def _cache_bytes(
    decoder: Decoder, keys: Mapping[str, Any], sequence_bytes: int, max_num_seqs: int
) -> int:
    """Returns the size of the KV cache, given what one sequence of the longest length needs."""
    if "kv_cache_memory_bytes" in keys:
        return byte_count("kv_cache_memory_bytes", keys["kv_cache_memory_bytes"])
    platform = decoder.selector.platform
    free_bytes = free_on_device(platform)
    on_cpu = decoder.device.type == "cpu"

    wanted = sequence_bytes * max_num_seqs
    usual_bytes = platform.decoding_sizes().cache_bytes
    if usual_bytes and (on_cpu or "gpu_memory_utilization" not in keys):
        wanted = min(wanted, max(usual_bytes, sequence_bytes))
    if on_cpu:
        return min(wanted, free_bytes // 2 // decoder.division.ranks.size)

    room = _room(decoder, keys, free_bytes)
    least = _least_bytes(decoder, keys, sequence_bytes, free_bytes)
    # The room rests on estimates, which must not stop a stage that could run.
    chosen = least if room < least else min(wanted, room)
    return min(chosen, _hard_limit(decoder, keys, free_bytes))


def _room(decoder: Decoder, keys: Mapping[str, Any], free_bytes: int) -> int:
    """Returns what is left for the cache on an accelerator, beside the weights and a step."""
    _, device_bytes = decoder.selector.platform.memory()
    step_bytes = _step_bytes(decoder, keys, decoder.attends_with_reference())
    if "gpu_memory_utilization" in keys:
        return _utilization_after_weights(decoder, keys) - step_bytes
    if CACHE_SHARE in keys:
        # It was worked out without the device, which may have no kernel that was counted on.
        share_after_weights = keys[CACHE_SHARE] + _step_bytes(decoder, keys, None)
    elif MEMORY_SHARE in keys:
        share_after_weights = keys[MEMORY_SHARE] - _weight_bytes(decoder)
    else:
        return unshared_cache_room(free_bytes, device_bytes, step_bytes)
    free_after_margin = free_bytes - margin(device_bytes, is_accelerator=True)
    return int(min(share_after_weights, free_after_margin)) - step_bytes


def _least_bytes(
    decoder: Decoder, keys: Mapping[str, Any], sequence_bytes: int, free_bytes: int
) -> int:
    """Returns the smallest cache that is worth starting with."""
    if "max_model_len" in keys:
        return sequence_bytes
    blocks = math.ceil(LEAST_CACHE_TOKENS / decoder.layout.block_tokens)
    return min(sequence_bytes, blocks * decoder.block_bytes, free_bytes // 2)


def _hard_limit(decoder: Decoder, keys: Mapping[str, Any], free_bytes: int) -> int:
    """Returns the size that the cache never exceeds, even if the stage then cannot start."""
    limit = int(_MAX_SHARE_OF_FREE_MEMORY * free_bytes)
    if "gpu_memory_utilization" in keys:
        return min(limit, _utilization_after_weights(decoder, keys))
    return limit


def _utilization_after_weights(decoder: Decoder, keys: Mapping[str, Any]) -> int:
    _, device_bytes = decoder.selector.platform.memory()
    return int(device_bytes * keys["gpu_memory_utilization"]) - _weight_bytes(decoder)


def _weight_bytes(decoder: Decoder) -> int:
    return sum(parameter.nbytes for parameter in decoder.model.parameters())


def _step_bytes(decoder: Decoder, keys: Mapping[str, Any], with_reference: bool | None) -> int:
    """Returns the room to leave for a step, or 0 if the configuration has unusual names."""
    try:
        shape = DecoderShape.of(decoder.model.config.get_text_config())
    except (AttributeError, TypeError, ValueError):
        return 0
    platform = decoder.selector.platform
    return embedded_step_bytes(shape, keys, platform, decoder.dtype, with_reference)
