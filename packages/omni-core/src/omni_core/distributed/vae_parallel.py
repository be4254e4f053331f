"""Shares a VAE's tiles among ranks. The tiler deals them out, once the VAE knows its ranks."""

from collections.abc import Mapping

from torch import nn

from omni_core.api import InputError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.config.tiling import Tiling
from omni_core.integrations.features import vaes_of
from omni_core.mesh.world import Mesh
from omni_core.vae.adapters import TrainedTilesAdapter, adapter_of
from omni_core.vae.tiled import RANKS

_REMEDY = "Leave `vae_patch_parallel_size` out"


def check(
    parallel: Parallel,
    settings: Settings,
    pipeline_class: type,
    components: Mapping[str, nn.Module],
) -> None:
    """Refuses a model or a tiling whose VAE work cannot be shared. It needs no weights."""
    vaes = vaes_of(components)
    if not vaes:
        raise InputError(
            f"This model or stage has no VAE. {_REMEDY}, or give it only to the stage that has "
            "one (--stage-overrides)."
        )
    adapter = adapter_of(vaes[0])
    if not adapter.declares_geometry:
        name = type(vaes[0]).__name__
        raise InputError(f"{name} declares no geometry, so its tiles cannot be shared. {_REMEDY}.")
    is_off = settings.was_argument("vae_tiling") and settings.vae_tiling == Tiling()
    if is_off and not isinstance(adapter, TrainedTilesAdapter):  # Such tiles are never off.
        raise InputError(f"Ranks share a VAE by tiles, and tiling is off. {_REMEDY}, or tile.")


def install(pipeline: object, components: Mapping[str, nn.Module], ranks: Mesh) -> None:
    """Tells the VAE for pictures, which comes first, the ranks that it runs on."""
    vaes = vaes_of(components)
    if vaes:
        vars(vaes[0])[RANKS] = ranks
