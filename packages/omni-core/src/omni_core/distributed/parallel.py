"""Checks and installs the modes of parallelism that divide one diffusion pipeline among ranks.

Each rank runs the stock pipeline on the same request, does its share of each call to the denoiser
or the VAE, and gets the whole result.
"""

from collections.abc import Mapping

from torch import nn

from omni_core.api import InputError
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
from omni_core.integrations.ip_adapters import projections_of
from omni_core.mesh.world import Mesh


def check(
    parallel: Parallel,
    settings: Settings,
    pipeline_class: type,
    components: Mapping[str, nn.Module],
) -> None:
    """Refuses a mode that cannot divide this pipeline, with these settings. It needs no weights."""
    if any(projections_of(model) for model in components.values()):
        _refuse_with_ip_adapter(parallel)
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


def _refuse_with_ip_adapter(parallel: Parallel) -> None:
    degrees = {
        "tensor_parallel_size": parallel.tensor,
        "ulysses_degree": parallel.ulysses,
        "pipeline_parallel_size": parallel.pipeline,
        "cfg_parallel_size": parallel.cfg,
    }
    for key, degree in degrees.items():
        if degree > 1:
            raise InputError(
                f"`{key}` cannot divide a denoiser that has an IP-Adapter. Remove one of them. To "
                "save memory, try `use_hsdp`, and to serve more requests, `num_replicas`."
            )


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
