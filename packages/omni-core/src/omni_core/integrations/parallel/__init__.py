"""One diffusion pipeline across ranks. Each runs the stock pipeline on the same request, does its
share of each call to the denoiser or the VAE, and gets the whole result."""

from collections.abc import Mapping

from torch import nn

from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.integrations.parallel import blocks, guidance, sequence, tiles
from omni_core.ranks.world import Ranks

# In the order in which they are installed, so from the innermost.
_MODES = {"pipeline": blocks, "ulysses": sequence, "cfg": guidance, "vae": tiles}


def check(
    parallel: Parallel, settings: Settings, pipeline_class: type, parts: Mapping[str, nn.Module]
) -> None:
    """Needs no weights."""
    for degree, mode in _MODES.items():
        if getattr(parallel, degree) > 1:
            mode.check(parallel, settings, pipeline_class, parts)


def install(pipeline: object, parts: Mapping[str, nn.Module], ranks: Ranks) -> None:
    """After routing, and before offload, tiling and step caches."""
    for degree, mode in _MODES.items():
        # Ranks that only share the denoiser still agree on an encoder's tiles.
        if (ranks.control.size if mode is tiles else getattr(ranks.parallel, degree)) > 1:
            mode.install(pipeline, parts, ranks)
