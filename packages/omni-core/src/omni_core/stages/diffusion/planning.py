"""Checks and plans a checkpoint before its weights load."""

import math
from collections.abc import Mapping

from torch import nn

from omni_core.api import Platform
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed import hsdp, parallel
from omni_core.distributed.tensor_parallel import TensorParallelism
from omni_core.integrations import features
from omni_core.integrations.routing import captured_components
from omni_core.planning.planner import Planner
from omni_core.weights.memory.free import free_on_device
from omni_core.weights.offload import gathered
from omni_core.weights.offload.group import has_device_memory
from omni_core.weights.offload.structure import declared_strategies
from omni_core.weights.quantized.conversion import as_if_quantized
from omni_core.weights.quantized.selection import ChosenLayer, choose_layers


def available_memory(settings: Settings, platform: Platform | None, degrees: Parallel) -> float:
    """Returns the bytes that each rank may use. It is infinite for a device that is not here."""
    if settings.max_memory:
        return settings.max_memory
    if platform is None:
        return math.inf
    ranks_sharing_memory = 1 if has_device_memory(platform) else degrees.size
    return free_on_device(platform) // ranks_sharing_memory


def layers_to_quantize(
    settings: Settings, components: Mapping[str, nn.Module]
) -> list[ChosenLayer]:
    """Returns the layers to quantize on load. Without the setting, all stay as they are stored."""
    quantization = settings.quantization_on_load
    return choose_layers(quantization, components) if quantization else []


def check_layers_to_quantize(checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuses a `quantization` that does not fit the model, if its configurations can tell."""
    if settings.quantization and checkpoint.skeletons.keys() == checkpoint.models.keys():
        layers_to_quantize(settings, checkpoint.skeletons)


def describe_division(components: Mapping[str, nn.Module], degrees: Parallel) -> list[str]:
    """Says how the ranks divide the weights of these components, which must still be whole."""
    tensor = TensorParallelism(components, degrees.tensor)
    return [*tensor.describe(), *hsdp.describe(degrees, components)]


def make_planner(
    checkpoint: Checkpoint,
    components: Mapping[str, nn.Module],
    settings: Settings,
    platform: Platform,
    available: float,
    degrees: Parallel,
) -> Planner:
    """Returns a planner for the components, loaded or not, after refusing unfit settings."""
    pipeline_class = checkpoint.pipeline_class
    declared = declared_strategies(pipeline_class, checkpoint.index)
    features.check(settings, pipeline_class, components)
    gathered.check(settings, degrees)
    parallel.check(degrees, settings, pipeline_class, components)
    tensor = TensorParallelism(components, degrees.tensor)
    chosen = layers_to_quantize(settings, components)
    tensor.check_quantization(chosen)
    edits = features.FusedLoras(components, pipeline_class, settings.allow_pickle).edits(
        settings.lora
    )

    # No plan can move the adapters, or what the checkpoint has besides these components.
    fixed_bytes = sum(file.stat().st_size for file in checkpoint.other_weight_files)
    for component_edits in edits.values():
        fixed_bytes += sum(edit.nbytes for edit in component_edits.values())
    # Weights that are edited, cut or cast cannot stay mapped from their files.
    copied = {*edits, *tensor.names}
    for name, stored in checkpoint.models.items():
        if name not in components:
            fixed_bytes += stored.size(checkpoint.dtype)
        if stored.dtype not in (None, checkpoint.dtype):
            copied.add(name)
    with tensor.as_if_cut(), as_if_quantized(chosen):
        return Planner(
            pipeline_class,
            components,
            settings,
            platform,
            available,
            declared=declared,
            fixed=fixed_bytes,
            copied=copied,
            captured=captured_components(components) if settings.graph_capture else (),
            parallel=degrees,
        )
