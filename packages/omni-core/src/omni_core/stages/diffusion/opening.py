"""Opens a diffusion stage's model: a checkpoint, a modular one, or a pipeline that is loaded."""

from dataclasses import replace
from typing import Any

from omni_core.api import InputError, Platform
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.file_names import names_file
from omni_core.checkpoints.modular import ModularCheckpoint, is_modular
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.settings import Settings
from omni_core.integrations.optimize import ADAPTERS
from omni_core.integrations.routing import components
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.vae.tiled import tiling_of
from omni_core.weights.memory.free import room_for
from omni_core.weights.offload.strategies import check_owner, installed_offloads


def open_checkpoint(model: str, settings: Settings, weights: bool = True) -> Any:
    """Returns a `Checkpoint`, or its like for a modular pipeline."""
    try:
        return Checkpoint(model, settings, weights)
    except MissingFileError:
        if names_file(model) or not is_modular(model, settings):
            raise
    if settings.quantized_files:
        raise InputError(
            f"{model!r} is a modular pipeline, which takes no file in `quantization`. Give the "
            "file as --component NAME=FILE."
        )
    return ModularCheckpoint(model, settings, weights)


def take_over(pipeline: Any, settings: Settings, platform: Platform) -> Settings:
    """Returns the settings for a loaded pipeline, which keep what `optimize` has turned on."""
    models = components(pipeline)
    check_owner(models, remedy="give `offload` to Omni")
    in_force: dict[str, Any] = {"cache": step_cache.installed(pipeline)}
    if adapters := vars(pipeline).get(ADAPTERS):
        in_force["lora"] = tuple(adapters.active)
        adapters.switch(())  # The stage fuses them again, and can then exchange them.
    for record in installed_offloads(models):
        in_force["offload"] = record.offload
    for model in models.values():
        if tiler := tiling_of(model):
            in_force["vae_tiling"] = tiler.tiling
    kept = {name: value for name, value in in_force.items() if not settings.was_given(name)}
    if settings.offload.mode == "auto" and settings.max_memory is None:
        kept["max_memory"] = room_for(models.values(), platform)  # Its weights may be there now.
    return replace(settings, **kept, dtype=str(pipeline.dtype).removeprefix("torch."))
