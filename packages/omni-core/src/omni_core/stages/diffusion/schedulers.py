"""Makes the scheduler that a request asks for, unless it would fail or give noise."""

import inspect
from typing import Any

import diffusers
import torch

from omni_core.api import InputError
from omni_core.internals import pipeline_source
from omni_core.plugin.errors import summarize, unknown
from omni_core.stages.diffusion.progress import inner_pipelines

SHORT_NAMES = {
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
    "deis": "DEISMultistepScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-a": "EulerAncestralDiscreteScheduler",
    "flow-euler": "FlowMatchEulerDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "lcm": "LCMScheduler",
    "pndm": "PNDMScheduler",
    "unipc": "UniPCMultistepScheduler",
}
_MIN_SHIFT = 0.01
_MAX_SHIFT = 100
_TRIAL_STEPS = 10
_ZERO_SNR = "rescale_betas_zero_snr"
_FLOW_SCHEDULERS = {"FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"}


def make_scheduler(pipeline: Any, original: Any, name: str, steps: int | None) -> Any:
    """Returns the scheduler called `name`, configured like the pipeline's `original` one.

    `name` is a short name or the name of a diffusers class.
    """
    class_name = SHORT_NAMES.get(name.lower(), name)
    if not class_name.endswith("Scheduler") or not hasattr(diffusers, class_name):
        raise unknown("scheduler", name, SHORT_NAMES)
    if original is None:
        raise InputError(f"{type(pipeline).__name__} has no scheduler to replace. Leave it out.")
    if inner_pipelines(pipeline):
        raise InputError(
            f"{type(pipeline).__name__} combines pipelines that have their own schedulers. Leave "
            "`scheduler` out."
        )
    reason = _objection(pipeline, original, class_name, steps)
    if reason:
        others = [
            short_name
            for short_name, other_class in SHORT_NAMES.items()
            if not _objection(pipeline, original, other_class, steps)
        ]
        remedy = f"Choose from: {', '.join(others)}." if others else "Leave it out."
        raise InputError(
            f"{type(pipeline).__name__} cannot use the scheduler {name!r}: {reason}. {remedy}"
        )
    return _build(original, class_name)


def with_flow_shift(scheduler: Any, shift: float) -> Any:
    """Returns a copy with this flow shift, which also replaces one that follows the size."""
    if not _MIN_SHIFT <= shift <= _MAX_SHIFT:
        raise InputError(f"`flow_shift` must be from {_MIN_SHIFT} to {_MAX_SHIFT}, not {shift!r}.")
    config = getattr(scheduler, "config", {})
    key = _shift_key(scheduler)
    if not (config and key and _is_flow(scheduler)):
        raise InputError("`flow_shift` is for flow-matching models only. Leave it out.")
    changes = {key: shift}
    if config.get("use_dynamic_shifting"):
        changes["use_dynamic_shifting"] = False
    return type(scheduler).from_config(config, **changes)


def _shift_key(scheduler: Any) -> str | None:
    """Returns the scheduler's name for its shift, if it has one.

    Its config cannot tell, since that may keep keys from a scheduler of another kind.
    """
    parameters = inspect.signature(type(scheduler).__init__).parameters
    for key in ("flow_shift", "shift"):
        if key in parameters:
            return key
    return None


def _is_flow(scheduler: Any) -> bool:
    flow_sigmas = scheduler.config.get("use_flow_sigmas")
    return type(scheduler).__name__.startswith("FlowMatch") or bool(flow_sigmas)


def _build(original: Any, class_name: str) -> Any:
    """Returns a scheduler of this class, with the original's config translated for it."""
    changes = {}
    if _is_flow(original) and class_name != type(original).__name__:
        if class_name.startswith("FlowMatch"):
            changes = {"shift": original.config.get("flow_shift", 1.0)}
        else:
            changes = {
                "flow_shift": original.config.get("shift", 1.0),
                "use_flow_sigmas": True,
                "prediction_type": "flow_prediction",
            }
    return getattr(diffusers, class_name).from_config(original.config, **changes)


def _objection(pipeline: Any, original: Any, class_name: str, steps: int | None) -> str | None:
    """Returns the reason why the pipeline cannot use this class of scheduler, if there is one."""
    if class_name == type(original).__name__:
        return None
    if class_name not in _compatible_classes(original):
        return f"the model was trained for another kind, {type(original).__name__}"
    parameters = inspect.signature(getattr(diffusers, class_name).__init__).parameters
    if original.config.get(_ZERO_SNR) and _ZERO_SNR not in parameters:
        return "the model was trained with zero terminal SNR, which it lacks"
    calls = pipeline_source.scheduler_calls(type(pipeline))
    try:
        trial = _build(original, class_name)
        unaccepted = set(calls.get("step", ())) - inspect.signature(trial.step).parameters.keys()
        if unaccepted:
            return f"the pipeline passes it {', '.join(sorted(unaccepted))}, which it does not take"
        if _is_flow(original):  # Its timesteps may need arguments that only the pipeline has.
            return None
        trial.set_timesteps(steps or _TRIAL_STEPS)
        if trial.init_noise_sigma != 1 and "scale_model_input" not in calls:
            return "it needs the model's input scaled, and the pipeline does not do that"
        _take_two_steps(trial)
    except Exception as error:
        return summarize(error).rstrip(".")
    return None


def _compatible_classes(original: Any) -> set[str]:
    if _is_flow(original):
        return _FLOW_SCHEDULERS
    names = {scheduler_class.__name__ for scheduler_class in original.compatibles}
    if "DDPMScheduler" in names:
        names.add("LCMScheduler")
    return names


def _take_two_steps(scheduler: Any) -> None:
    """Runs the scheduler on a tiny sample, so that a failure shows before the model runs."""
    sample = torch.ones(1, 1, 2, 2)
    with torch.random.fork_rng(devices=[]):
        for timestep in scheduler.timesteps[:2]:
            scheduler.scale_model_input(sample, timestep)
            sample = scheduler.step(sample, timestep, sample, return_dict=False)[0]
