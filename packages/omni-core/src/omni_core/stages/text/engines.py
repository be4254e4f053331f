"""Chooses the engine that runs a text stage's model, and starts it."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from omni_core.api import Cores, InputError, OmniError
from omni_core.checkpoints.text import TextModel
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.internals.generation import use_default_attention
from omni_core.kernels.selection import Selector
from omni_core.mesh.world import Mesh, join
from omni_core.planning.decoding_memory import context_length
from omni_core.plugin.errors import summarize
from omni_core.stages.text.cache_size import size_cache, size_unpaged_cache
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Engine
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.handover import ExclusiveCores, HandoverEngine
from omni_core.stages.text.loading import (
    NAN_OUTPUT,
    UnpagedModel,
    is_machine_fault,
    load_model,
    longest_sequence,
)
from omni_core.stages.text.unpaged import UnpagedEngine


def start_engine(
    config: StageConfig,
    model: TextModel,
    selector: Selector,
    cores: Cores,
    grammars: GrammarCompiler | None,
    load: Callable[[Mesh], Path | Backbone],
) -> Engine:
    """Starts vLLM if the stage asks for it, and otherwise the fastest engine that holds the model.

    `load` returns what the embedded engine runs: a model's folder, or this rank's share of a model
    that is loaded.
    """
    if config.values.get("engine") == "vllm":
        from omni_core.stages.text.vllm_engine import VllmEngine

        return VllmEngine(config, model.plain_folder, selector, grammars=grammars)
    ranks = join(config.parallel, config.rank_assignment, selector.backend.collective_backend)
    source = load(ranks)
    if isinstance(source, Backbone):
        return EmbeddedEngine(config, source, selector, cores, ranks=ranks, grammars=grammars)
    replays = not config.values.get("enforce_eager")
    loaded = load_model(source, config.settings, selector, replays, ranks)
    if isinstance(loaded, UnpagedModel):
        engine = UnpagedEngine(config, loaded.model, selector, cores, loaded.reason, grammars)
        return _proven(engine, config)
    if ranks.tensor.size == 1 and longest_sequence(loaded) < _wanted_length(config, loaded):
        return _start_both(config, loaded, cores, grammars)
    return EmbeddedEngine(config, loaded, selector, cores, ranks=ranks, grammars=grammars)


def _wanted_length(config: StageConfig, decoder: Decoder) -> int:
    """Returns the length that the stage asks for, as far as the model has positions for it."""
    longest = context_length(decoder.model.config.get_text_config()) or 0
    return min(config.values.get("max_model_len") or longest, longest)


def _start_both(
    config: StageConfig, decoder: Decoder, cores: Cores, grammars: GrammarCompiler | None
) -> Engine:
    """Starts the paged engine, and the unpaged one for the sequences that are too long for it."""
    longest_paged = longest_sequence(decoder)
    paged_config = config
    if config.values.get("max_model_len"):
        paged_config = _with_keys(config, max_model_len=longest_paged)
    paged_config, config = _divide_caches(paged_config, config, decoder)
    exclusive = ExclusiveCores(cores)
    paged = EmbeddedEngine(paged_config, decoder, decoder.selector, exclusive, grammars=grammars)
    reason = f"a sequence of over {longest_paged} tokens cannot be paged"
    try:
        use_default_attention(decoder.model)
        unpaged = UnpagedEngine(
            config, decoder.model, decoder.selector, exclusive, reason, grammars
        )
    except BaseException:
        paged.close()
        raise
    return HandoverEngine(paged, unpaged, exclusive, grammars)


def _divide_caches(
    paged: StageConfig, unpaged: StageConfig, decoder: Decoder
) -> tuple[StageConfig, StageConfig]:
    """Shares an accelerator's room between two engines, each of which would take it all."""
    platform = decoder.selector.platform
    keys = _given_keys(unpaged)
    if platform.device_type == "cpu" or "kv_cache_memory_bytes" in keys:
        return paged, unpaged
    sequences = keys.get("max_num_seqs", platform.decoding_sizes().max_num_seqs)
    blocks, longest_paged = size_cache(decoder, _given_keys(paged), sequences)
    one_paged = math.ceil(longest_paged / decoder.layout.block_tokens) * decoder.block_bytes
    room, token_bytes, longest = size_unpaged_cache(decoder.model, platform, decoder.dtype, keys)
    # A length that nobody asked for shrinks to fit the cache.
    needed = longest * token_bytes if "max_model_len" in keys else decoder.block_bytes
    reserved = max(needed, min(longest * token_bytes, room // 2))
    for_paged = min(blocks * decoder.block_bytes, max(room - reserved, one_paged))
    return (
        _with_keys(paged, kv_cache_memory_bytes=for_paged),
        _with_keys(unpaged, kv_cache_memory_bytes=max(room - for_paged, needed)),
    )


def _given_keys(config: StageConfig) -> dict[str, Any]:
    return {name: value for name, value in config.values.items() if value is not None}


def _with_keys(config: StageConfig, **keys: Any) -> StageConfig:
    return replace(config, values={**config.values, **keys})


def _proven(engine: UnpagedEngine, config: StageConfig) -> UnpagedEngine:
    """Returns the engine once its model has run, so that no request is the first to find out."""
    try:
        if engine.try_model().isnan().any():
            raise OmniError(NAN_OUTPUT)
    except Exception as error:
        engine.close()
        if isinstance(error, OmniError) or is_machine_fault(error):
            raise
        remedy = "Check that it is made for the installed transformers, and reads plain text"
        if config.settings.quantization:
            remedy = "If it reads a layer's weights itself, add that layer to `ignored_layers`"
        raise InputError(
            f"transformers cannot generate text with {config.model!r} ({summarize(error)}). "
            f"{remedy}."
        ) from error
    return engine
