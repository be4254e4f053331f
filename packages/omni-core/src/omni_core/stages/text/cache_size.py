"""Decides how large the embedded engine's KV cache is."""

import math
from collections.abc import Mapping
from typing import Any

from omni_core.api import InputError
from omni_core.config.values import byte_count, format_bytes
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.stages.text.loading import longest_sequence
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
    if "gpu_memory_utilization" in keys and decoder.device.type != "cpu":
        weight_bytes = sum(parameter.nbytes for parameter in decoder.model.parameters())
        _, device_bytes = platform.memory()
        allowed = int(device_bytes * keys["gpu_memory_utilization"]) - weight_bytes
        return min(allowed, full_batch_bytes, int(_MAX_SHARE_OF_FREE_MEMORY * free_bytes))
    usual_bytes = platform.decoding_sizes().cache_bytes or full_batch_bytes
    return min(max(sequence_bytes, usual_bytes), full_batch_bytes, free_bytes // 2)
