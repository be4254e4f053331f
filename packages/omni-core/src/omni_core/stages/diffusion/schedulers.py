"""Makes a request's own scheduler, unless it would fail or give noise with this pipeline."""

import ast
import inspect
import textwrap
from collections.abc import Collection
from typing import Any

import diffusers
import torch

from omni_core.api import InputError
from omni_core.plugin.errors import summarize, unknown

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
_FLOW = {"FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"}


def make_scheduler(pipeline: Any, own: Any, name: str, steps: int | None) -> Any:
    """`own` is the one that it came with. `name` is a short name or a diffusers class name."""
    class_name = SHORT_NAMES.get(name.lower(), name)
    if not class_name.endswith("Scheduler") or not hasattr(diffusers, class_name):
        raise unknown("scheduler", name, SHORT_NAMES)
    if own is None:
        raise InputError(f"{type(pipeline).__name__} has no scheduler to replace. Leave it out.")
    if reason := _objection(pipeline, own, class_name, steps):
        others = [n for n, to in SHORT_NAMES.items() if not _objection(pipeline, own, to, steps)]
        remedy = f"Choose from: {', '.join(others)}." if others else "Leave it out."
        raise InputError(
            f"{type(pipeline).__name__} cannot use the scheduler {name!r}: {reason}. {remedy}"
        )
    return _build(own, class_name)


def shifted(scheduler: Any, shift: float) -> Any:
    """A copy with this shift, also in place of one that follows the picture's size."""
    if not 0.01 <= shift <= 100:
        raise InputError(f"`flow_shift` must be from 0.01 to 100, not {shift!r}.")
    config = getattr(scheduler, "config", {})
    key = next((key for key in ("flow_shift", "shift") if key in _parameters(scheduler)), None)
    if not (config and key and _is_flow(scheduler)):
        raise InputError("`flow_shift` is for flow-matching models only. Leave it out.")
    fixed = {"use_dynamic_shifting": False} if config.get("use_dynamic_shifting") else {}
    return type(scheduler).from_config(config, **{key: shift}, **fixed)


def _parameters(scheduler: Any) -> Collection[str]:
    """Its config may also have keys that it ignores, left by a scheduler of another kind."""
    return inspect.signature(type(scheduler).__init__).parameters


def _is_flow(scheduler: Any) -> bool:
    flow_sigmas = scheduler.config.get("use_flow_sigmas")
    return type(scheduler).__name__.startswith("FlowMatch") or bool(flow_sigmas)


def _build(own: Any, class_name: str) -> Any:
    changes = {}
    if _is_flow(own) and class_name != type(own).__name__:
        if class_name.startswith("FlowMatch"):
            changes = {"shift": own.config.get("flow_shift", 1.0)}
        else:
            changes = {
                "flow_shift": own.config.get("shift", 1.0),
                "use_flow_sigmas": True,
                "prediction_type": "flow_prediction",
            }
    return getattr(diffusers, class_name).from_config(own.config, **changes)


def _objection(pipeline: Any, own: Any, class_name: str, steps: int | None) -> str | None:
    if class_name == type(own).__name__:
        return None
    family = _FLOW if _is_flow(own) else {kind.__name__ for kind in own.compatibles}
    if "DDPMScheduler" in family:
        family = family | {"LCMScheduler"}
    if class_name not in family:
        return f"the model was trained for another kind, {type(own).__name__}"
    calls = _scheduler_calls(type(pipeline))
    try:
        trial = _build(own, class_name)
        takes = inspect.signature(trial.step).parameters
        if extra := calls.get("step", set()) - takes.keys():
            return f"the pipeline passes it {', '.join(sorted(extra))}, which it does not take"
        if _is_flow(own):  # Its timesteps may need arguments that only the pipeline has.
            return None
        trial.set_timesteps(steps or 10)
        if trial.init_noise_sigma != 1 and "scale_model_input" not in calls:
            return "it needs the model's input scaled, and the pipeline does not do that"
        sample = torch.ones(1, 1, 2, 2)
        with torch.random.fork_rng(devices=[]):
            for timestep in trial.timesteps[:2]:
                trial.scale_model_input(sample, timestep)
                sample = trial.step(sample, timestep, sample, return_dict=False)[0]
    except Exception as error:
        return summarize(error).rstrip(".")
    return None


def _scheduler_calls(kind: Any) -> dict[str, set[str]]:
    """The methods that the pipeline calls on `self.scheduler`, with their keywords."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind.__call__)))
    except (OSError, SyntaxError):
        return {}
    calls: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            owner, _, method = ast.unparse(node.func).rpartition(".")
            if owner == "self.scheduler":
                calls.setdefault(method, set()).update(k.arg for k in node.keywords if k.arg)
    return calls
