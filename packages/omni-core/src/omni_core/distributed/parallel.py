"""One diffusion pipeline across ranks. Each runs the stock pipeline on the same request, does its
share of each call to the denoiser or the VAE, and gets the whole result."""

from collections.abc import Mapping

from torch import nn

from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed import cfg_parallel, pipeline_parallel, ulysses, vae_parallel
from omni_core.mesh.world import Mesh

# In the order in which they are installed, so from the innermost.
_MODES = {
    "pipeline": pipeline_parallel,
    "ulysses": ulysses,
    "cfg": cfg_parallel,
    "vae": vae_parallel,
}


def check(
    parallel: Parallel, settings: Settings, pipeline_class: type, parts: Mapping[str, nn.Module]
) -> None:
    """Needs no weights."""
    for degree, mode in _MODES.items():
        if getattr(parallel, degree) > 1:
            mode.check(parallel, settings, pipeline_class, parts)


def install(pipeline: object, parts: Mapping[str, nn.Module], ranks: Mesh) -> None:
    """After routing, and before offload, tiling and step caches."""
    for degree, mode in _MODES.items():
        # Ranks that only share the denoiser still agree on an encoder's tiles.
        if (ranks.control.size if mode is vae_parallel else getattr(ranks.parallel, degree)) > 1:
            mode.install(pipeline, parts, ranks)
