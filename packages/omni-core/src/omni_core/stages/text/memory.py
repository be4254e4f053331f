"""Estimates the memory of a stage that decodes tokens, on either engine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from omni_core.api import CacheLayout, MemoryEstimate, Platform
from omni_core.checkpoints.find import file_bytes, open_model
from omni_core.checkpoints.pretrained import find_weights, read_config
from omni_core.checkpoints.quantized.declaration import MODELOPT_FILE
from omni_core.checkpoints.quantized.find import find_file, names_gguf, size_of_file
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.sizes import loaded_bytes, skeleton_bytes
from omni_core.checkpoints.text import causal_skeleton, open_quantized
from omni_core.config.deploy.devices import devices_per_replica
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.quantization import MAIN, METHODS
from omni_core.config.settings import Settings
from omni_core.config.values import byte_count
from omni_core.integrations.decoding.fused_decoder import is_fusable
from omni_core.planning.decoding_memory import DecoderShape, longrope_length
from omni_core.planning.head_shares import most_key_heads
from omni_core.stages.text.ranks import weight_share
from omni_core.weights.quantized.conversion import as_if_quantized
from omni_core.weights.quantized.selection import choose_layers

LEAST_CACHE_TOKENS = 2048
"""A smaller KV cache would run, but would cut ordinary conversations short."""

_PREFERRED_CACHE_BYTES = 2**30
# vLLM's tokens and sequences in a step, below 70 GiB of memory and above, in its `arg_utils.py`.
_VLLM_STEP = (8192, 256)
_VLLM_LARGE_STEP = (16384, 1024)


def estimate_text_model(config: StageConfig, platform: Platform) -> MemoryEstimate:
    """Returns the estimate for a causal language model, whether quantized or not."""
    model, settings = config.model or "", config.settings
    if not names_gguf(model):
        return open_model(model, settings.revision, partial(_estimate_folder, config, platform))
    path = find_file(model, settings.revision, download=False)
    if not path.is_file():
        return MemoryEstimate(
            weight_bytes=size_of_file(model, settings.revision),
            useful_bytes=math.inf,
            note="weights only, until the GGUF file is downloaded",
            remedy="choose a smaller GGUF type",
        )
    stored = open_quantized(path, settings)
    assert stored is not None
    skeleton = stored.skeleton()
    weight_bytes = _weight_bytes(skeleton, stored.config, config, platform)
    weight_bytes = int(weight_bytes * weight_share(skeleton, config))
    return estimate_decoding(config, platform, DecoderShape.of(stored.config), weight_bytes)


def estimate_decoding(
    config: StageConfig,
    platform: Platform,
    shape: DecoderShape,
    weight_bytes: int,
    keeps_hidden: bool = False,
) -> MemoryEstimate:
    """Returns the estimate for a stage whose engine runs a model of this shape and size.

    `weight_bytes` is what the fullest of its ranks holds, and so the estimate is for that rank.

    With `keeps_hidden`, the cache also holds each token's hidden state, for the next stage.
    """
    keys = {name: value for name, value in config.values.items() if value is not None}
    dtype = getattr(torch, config.settings.dtype)
    itemsize = dtype.itemsize
    ranks = devices_per_replica({"parallel_config": {}, **keys})
    is_vllm = keys.get("engine") == "vllm"
    is_fp8 = str(keys.get("engine_args", {}).get("kv_cache_dtype")).startswith("fp8")
    token_bytes = shape.token_bytes(1 if is_fp8 else itemsize, ranks)
    if ranks > 1 and not is_vllm:
        key_heads = most_key_heads(shape.heads, shape.key_heads, ranks, shape.attention_layers)
        token_bytes = key_heads * shape.values_per_head * itemsize
    if keeps_hidden and not is_vllm:
        token_bytes += shape.hidden_size * itemsize

    longest = keys.get("max_model_len", shape.max_positions)
    sequence_bytes = (longest + -longest % CacheLayout.block_tokens) * token_bytes
    sequences = keys.get("max_num_seqs", platform.decoding_sizes().max_num_seqs)
    # A recurrent model keeps no keys, and its config does not tell the size of its states.
    full_batch = sequences * sequence_bytes or _PREFERRED_CACHE_BYTES
    # Only the embedded engine shortens a length that nobody asked for.
    least = sequence_bytes
    if not is_vllm and "max_model_len" not in keys:
        least = min(sequence_bytes, LEAST_CACHE_TOKENS * token_bytes)
    usual = platform.decoding_sizes().cache_bytes
    preferred = min(max(sequence_bytes, usual or _PREFERRED_CACHE_BYTES), full_batch)
    useful = preferred if usual and not is_vllm else full_batch
    if "kv_cache_memory_bytes" in keys:
        least = preferred = useful = byte_count(
            "kv_cache_memory_bytes", keys["kv_cache_memory_bytes"]
        )
    if not is_vllm and longest > (shape.longrope_length or longest):
        preferred, useful = 2 * preferred, 2 * useful  # Each of its two engines has a cache.

    if is_vllm:
        working = shape.step_bytes(*_largest_step(shape, keys, platform, *_VLLM_STEP), itemsize)
        large_step = _largest_step(shape, keys, platform, *_VLLM_LARGE_STEP)
        most_working = shape.step_bytes(*large_step, itemsize)
    else:
        working = most_working = embedded_step_bytes(shape, keys, platform, dtype)
    return MemoryEstimate(
        weight_bytes=weight_bytes,
        working_bytes=working,
        cache_bytes=least,
        preferred_bytes=weight_bytes + most_working + preferred,
        useful_bytes=weight_bytes + most_working + useful,
        remedy="quantize it, or lower `max_model_len` or `max_num_seqs`",
    )


def embedded_step_bytes(
    shape: DecoderShape,
    keys: Mapping[str, Any],
    platform: Platform,
    dtype: torch.dtype,
    with_reference: bool | None = None,
) -> int:
    """Returns what the embedded engine takes beside its weights and its KV cache.

    `with_reference` says whether the reference kernel attends. If that is not known yet, it is
    taken to do so where the platform has no paged attention for this dtype.
    """
    sizes = platform.decoding_sizes()
    tokens, sequences, graphs = _largest_step(
        shape, keys, platform, sizes.max_num_batched_tokens, sizes.max_num_seqs
    )
    total = shape.step_bytes(tokens, sequences, graphs, dtype.itemsize)
    if with_reference is None:
        with_reference = not _has_paged_attention(platform, dtype)
    if with_reference and platform.device_type != "cpu":  # There it reads one sequence at a time.
        context = keys.get("max_model_len", shape.max_positions)
        total += shape.reference_attention_bytes(tokens, sequences, context, graphs, dtype.itemsize)
    return total


def _has_paged_attention(platform: Platform, dtype: torch.dtype) -> bool:
    kernels = (kernel for kernel in platform.kernels() if kernel.operator == "paged_attention")
    return any(dtype in kernel.limits.dtypes for kernel in kernels)


def _largest_step(
    shape: DecoderShape,
    keys: Mapping[str, Any],
    platform: Platform,
    default_tokens: int,
    default_sequences: int,
) -> tuple[int, int, Sequence[int]]:
    """Returns the most tokens and sequences in a step, and the batch sizes that have graphs."""
    tokens = keys.get("max_num_batched_tokens", default_tokens)
    if keys.get("enable_chunked_prefill") is False:
        tokens = max(tokens, keys.get("max_model_len", shape.max_positions))
    graphs = () if keys.get("enforce_eager") else platform.decoding_sizes().graph_batch_sizes
    return tokens, keys.get("max_num_seqs", default_sequences), graphs


def _estimate_folder(
    config: StageConfig, platform: Platform, repository: Repository
) -> MemoryEstimate:
    settings = config.settings
    repository.path("config.json")
    if settings.trust_remote_code:
        repository.download_metadata(with_code=True)
    model_config = read_config(repository.name, repository.folder, settings.trust_remote_code)
    text_config = model_config.get_text_config()
    is_stored_quantized = repository.has(MODELOPT_FILE) or any(
        getattr(each, "quantization_config", None) for each in (model_config, text_config)
    )
    skeleton = causal_skeleton(model_config, settings)
    if MAIN in settings.quantized_files:
        weight_bytes = size_of_file(settings.quantized_files[MAIN])
    elif is_stored_quantized:
        weight_bytes = file_bytes(repository, find_weights(repository, settings).file_names())
    elif skeleton:
        weight_bytes = _weight_bytes(skeleton, model_config, config, platform)
    else:  # Only vLLM has its class.
        dtype = getattr(torch, settings.dtype)
        weight_bytes = loaded_bytes(find_weights(repository, settings), dtype)
    weight_bytes = int(weight_bytes * weight_share(skeleton, config))
    estimate = estimate_decoding(config, platform, DecoderShape.of(text_config), weight_bytes)
    if settings.quantization_on_load and not (is_stored_quantized or _has_our_methods(settings)):
        return replace(estimate, note="its weights are counted as if vLLM did not quantize them")
    return estimate


def _weight_bytes(skeleton: Any, model_config: Any, config: StageConfig, platform: Platform) -> int:
    settings = config.settings
    dtype = getattr(torch, settings.dtype)
    is_embedded = config.values.get("engine") != "vllm"
    if dtype == torch.float32 and is_embedded and _stays_bfloat16(model_config, platform):
        dtype = torch.bfloat16
    chosen = []
    if settings.quantization_on_load and _has_our_methods(settings):
        chosen = choose_layers(settings.quantization_on_load, {type(skeleton).__name__: skeleton})
    with as_if_quantized(chosen):
        return skeleton_bytes(skeleton, dtype)


def _has_our_methods(settings: Settings) -> bool:
    schemes = settings.quantization.schemes if settings.quantization else ()
    return all(scheme.method in METHODS for scheme in schemes)


def _stays_bfloat16(model_config: Any, platform: Platform) -> bool:
    """Returns whether a float32 model will leave its matrices in bfloat16, as they are stored."""
    has_kernel = any("bfloat16_weight" in kernel.limits.features for kernel in platform.kernels())
    is_fused = is_fusable(model_config) and not longrope_length(model_config)
    return has_kernel and model_config.dtype == torch.bfloat16 and is_fused
