"""Checks and plans a checkpoint before its weights load."""

import math
from collections.abc import Mapping

from torch import nn

from omni_core.api import Platform
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed import parallel
from omni_core.integrations import features
from omni_core.planning.planner import Planner
from omni_core.weights.memory.free import free_on_device
from omni_core.weights.offload import gathered
from omni_core.weights.offload.group import is_separate
from omni_core.weights.offload.structure import declared_by


def available_memory(settings: Settings, platform: Platform | None, degrees: Parallel) -> float:
    """For each rank. Infinite for a device that is not here."""
    if settings.max_memory or platform is None:
        return settings.max_memory or math.inf
    return free_on_device(platform) // (1 if is_separate(platform) else degrees.size)


def prepare(
    checkpoint: Checkpoint,
    parts: Mapping[str, nn.Module],
    settings: Settings,
    platform: Platform,
    available: float,
    degrees: Parallel,
) -> Planner:
    """Refuses the settings that these components, loaded or not, cannot honour."""
    kind = checkpoint.pipeline_class
    declared = declared_by(kind, checkpoint.index)
    features.check(settings, kind, parts, declared)
    gathered.check(settings, degrees)
    parallel.check(degrees, settings, kind, parts)
    edits = features.Adapters(parts, kind, settings.allow_pickle).edits(settings.lora)
    models = checkpoint.models
    fixed = sum(edit.nbytes for own in edits.values() for edit in own.values())
    fixed += sum(own.size(checkpoint.dtype) for name, own in models.items() if name not in parts)
    cast = {name for name, own in models.items() if own.dtype not in (None, checkpoint.dtype)}
    return Planner(
        kind,
        parts,
        settings,
        platform,
        available,
        declared=declared,
        fixed=fixed + sum(file.stat().st_size for file in checkpoint.others),
        copied=cast | edits.keys(),
        parallel=degrees,
    )
