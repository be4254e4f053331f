"""Checks and installs the modes of parallelism that divide one diffusion pipeline among ranks.

Each rank runs the stock pipeline on the same request, does its share of each call to the denoiser
or the VAE, and gets the whole result.
"""

from collections.abc import Mapping

from torch import nn

from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed import (
    cfg_parallel,
    hsdp,
    pipeline_parallel,
    tensor_parallel,
    ulysses,
    vae_parallel,
)
from omni_core.mesh.world import Mesh


def check(
    parallel: Parallel,
    settings: Settings,
    pipeline_class: type,
    components: Mapping[str, nn.Module],
) -> None:
    """Refuses a mode that cannot divide this pipeline, with these settings. It needs no weights."""
    if parallel.tensor > 1:
        tensor_parallel.check(parallel, settings, pipeline_class, components)
    if parallel.hsdp_shards > 1:
        hsdp.check(parallel, settings, pipeline_class, components)
    if parallel.pipeline > 1:
        pipeline_parallel.check(parallel, settings, pipeline_class, components)
    if parallel.ulysses > 1:
        ulysses.check(parallel, settings, pipeline_class, components)
    if parallel.cfg > 1:
        cfg_parallel.check(parallel, settings, pipeline_class, components)
    if parallel.vae > 1:
        vae_parallel.check(parallel, settings, pipeline_class, components)


def install(pipeline: object, components: Mapping[str, nn.Module], mesh: Mesh) -> None:
    """Divides the pipeline. Call it once weights are divided and routed, and before offload."""
    # The innermost mode comes first.
    if mesh.parallel.pipeline > 1:
        pipeline_parallel.install(pipeline, components, mesh)
    if mesh.parallel.ulysses > 1:
        ulysses.install(pipeline, components, mesh)
    if mesh.parallel.cfg > 1:
        cfg_parallel.install(pipeline, components, mesh)
    # Ranks that share only the denoiser must still agree on the tiles of the VAE's encoder.
    if mesh.control.size > 1:
        vae_parallel.install(pipeline, components, mesh)
