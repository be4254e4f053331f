"""Holds the private parts of libraries that only the benchmarks use."""

from typing import Any

import torch

from omni_core.internals.vae import CLIP_METHODS

CLIP_DECODING_METHODS = (CLIP_METHODS.decode, "_blend")
"""The methods in which a VAE that works clip by clip decodes a clip, and joins it to the last."""
SPEECH_EMBEDDING_METHOD = "_prepare_embed_inputs"
"""The method in which a voice-cloning model embeds its text and audio tokens."""


def enable_context_parallel_on_cpu(model: Any, rank: int, degree: int) -> None:
    """Turns on diffusers' own Ulysses attention, over torch's default process group.

    It does what `enable_parallelism` does, which itself fails on a machine with no accelerator.
    """
    from diffusers import ContextParallelConfig, ParallelConfig
    from diffusers.hooks.context_parallel import apply_context_parallel
    from torch.distributed.device_mesh import init_device_mesh

    context: Any = ContextParallelConfig(ulysses_degree=degree)
    config: Any = ParallelConfig(context_parallel_config=context)
    mesh = init_device_mesh("cpu", context.mesh_shape, mesh_dim_names=context.mesh_dim_names)
    config.setup(rank, degree, torch.device("cpu"), mesh=mesh)
    for processor in model.attn_processors.values():
        processor._parallel_config = config
    apply_context_parallel(model, context, model._cp_plan)
