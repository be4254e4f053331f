"""Gives a call the scheduler that its request asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omni_core.api import InputError
from omni_core.stages.diffusion.arguments import PipelineCall
from omni_core.stages.diffusion.traits import without_karras

_DEFAULT_TRAIN_TIMESTEPS = 1000


def with_scheduler(call: PipelineCall, default: Any, options: Mapping[str, Any]) -> PipelineCall:
    """Returns the call, with a scheduler if the options ask for another than the `default`."""
    steps = call.arguments.get("num_inference_steps")
    _check_timesteps(default, steps)
    if "scheduler" not in options and "flow_shift" not in options:
        return call
    from omni_core.stages.diffusion.schedulers import make_scheduler, with_flow_shift

    scheduler = default
    if "scheduler" in options:
        scheduler = make_scheduler(call.pipeline, scheduler, options["scheduler"], steps)
    if "flow_shift" in options:
        scheduler = with_flow_shift(without_karras(scheduler), options["flow_shift"])
    return replace(call, scheduler=scheduler)


def _check_timesteps(scheduler: Any, steps: int | None) -> None:
    """Refuses more steps than a model with discrete timesteps was trained with."""
    config = getattr(scheduler, "config", {})
    trained = config.get("num_train_timesteps", _DEFAULT_TRAIN_TIMESTEPS)
    usable = trained - config.get("steps_offset", 0)
    if "beta_start" in config and (steps or 0) > usable:
        raise InputError(f"This model has only {usable} timesteps. Ask for no more steps.")
