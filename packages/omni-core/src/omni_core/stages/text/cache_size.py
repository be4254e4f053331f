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
    full_batch_bytes = sequence_bytes * max_num_seqs
    usual_bytes = platform.decoding_sizes().cache_bytes
    wanted = min(max(sequence_bytes, usual_bytes or full_batch_bytes), full_batch_bytes)
    if decoder.device.type == "cpu":
        return min(wanted, free_bytes // 2)

    _, device_bytes = platform.memory()
    weight_bytes = sum(parameter.nbytes for parameter in decoder.model.parameters())
    most = int(_MAX_SHARE_OF_FREE_MEMORY * free_bytes)
    if "gpu_memory_utilization" in keys:
        allowed = int(device_bytes * keys["gpu_memory_utilization"]) - weight_bytes
        room = allowed - _step_bytes(decoder, keys)
        most = min(most, allowed)
        wanted = full_batch_bytes
    else:
        room = free_bytes - margin(device_bytes, is_accelerator=True) - _step_bytes(decoder, keys)
        if CACHE_SHARE in keys:
            room = min(room, keys[CACHE_SHARE])
        elif MEMORY_SHARE in keys:
            room = min(room, keys[MEMORY_SHARE] - weight_bytes - _step_bytes(decoder, keys))
    # `room` rests on estimates, which must not stop a stage that could run.
    least = sequence_bytes
    if "max_model_len" not in keys:
        blocks = math.ceil(LEAST_CACHE_TOKENS / decoder.layout.block_tokens)
        least = min(least, blocks * decoder.block_bytes, free_bytes // 2)
    return min(max(min(wanted, room), least), most)


def _step_bytes(decoder: Decoder, keys: Mapping[str, Any]) -> int:
    """Returns the room to leave for a step, or 0 if the configuration has unusual names."""
    try:
        shape = DecoderShape.of(decoder.model.config.get_text_config())
    except (AttributeError, TypeError, ValueError):
        return 0
    return embedded_step_bytes(shape, keys, decoder.selector.platform, decoder.dtype.itemsize)
