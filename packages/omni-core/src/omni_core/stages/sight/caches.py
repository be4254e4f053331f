"""Divides a stage's room for caches between its engine for text and its engine for pictures."""

import math
from dataclasses import replace
from typing import Any

from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.stages.text.cache_size import size_cache, size_unpaged_cache
from omni_core.weights.memory.free import free_on_device

_SHARE_OF_PICTURES = 0.25


def divide_caches(
    config: StageConfig, model: Any, decoder: Decoder
) -> tuple[StageConfig, StageConfig]:
    """Returns the settings of the paged engine and of the unpaged one, before either has started.

    Text keeps the length that it would have alone. Pictures get what their cache holds.
    """
    keys = {name: value for name, value in config.values.items() if value is not None}
    platform = decoder.selector.platform
    if platform.device_type == "cpu" or "kv_cache_memory_bytes" in keys:
        return config, config  # Each has a cache of that size, which takes memory as it fills.
    sequences = keys.get("max_num_seqs", platform.decoding_sizes().max_num_seqs)
    blocks, longest = size_cache(decoder, keys, sequences)
    longest_bytes = math.ceil(longest / decoder.layout.block_tokens) * decoder.block_bytes
    keys.pop("max_model_len", None)
    room = size_unpaged_cache(model, platform, decoder.dtype, keys).cache_bytes
    share = int(room * _SHARE_OF_PICTURES)
    for_text = min(blocks * decoder.block_bytes, max(room - share, longest_bytes))
    # Where text needs more than its share, pictures borrow from the rest of the device.
    for_pictures = max(room - for_text, min(share, (free_on_device(platform) - for_text) // 2))
    return (
        replace(config, values={**config.values, "kv_cache_memory_bytes": for_text}),
        replace(config, values={**keys, "kv_cache_memory_bytes": for_pictures}),
    )
