"""Records how a diffusers pipeline made a sample."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from omni_core.api import Provenance, Request
from omni_core.checkpoints.public_name import public_name
from omni_core.config.lora import parse_loras
from omni_core.config.settings import Settings
from omni_core.stages.diffusion.signature import parameters_of

_PROMPT_NAME = re.compile(r"(negative_)?prompt(_\d)?")
_RECORDED_DEFAULTS = ("guidance_scale", "true_cfg_scale", "strength")
"""The arguments that are recorded even if the request leaves them to the pipeline."""
_NOT_RECORDED = ("num_inference_steps", "width", "height", "partial_images")
"""These are written in another form, or do not change the sample."""
_SAMPLERS = {
    "DDIMScheduler": "DDIM",
    "DDPMScheduler": "DDPM",
    "DEISMultistepScheduler": "DEIS",
    "DPMSolverSDEScheduler": "DPM++ SDE",
    "EulerAncestralDiscreteScheduler": "Euler a",
    "EulerDiscreteScheduler": "Euler",
    "FlowMatchEulerDiscreteScheduler": "Euler",
    "FlowMatchHeunDiscreteScheduler": "Heun",
    "HeunDiscreteScheduler": "Heun",
    "KDPM2AncestralDiscreteScheduler": "DPM2 a",
    "KDPM2DiscreteScheduler": "DPM2",
    "LCMScheduler": "LCM",
    "LMSDiscreteScheduler": "LMS",
    "UniPCMultistepScheduler": "UniPC",
}
"""By diffusers' class, the name that AUTOMATIC1111 and the tools that follow it use."""
_DPM_SOLVERS = {"dpmsolver++": "DPM++ {order}M", "sde-dpmsolver++": "DPM++ {order}M SDE"}
_SCHEDULES = {
    "use_karras_sigmas": "Karras",
    "use_exponential_sigmas": "Exponential",
    "use_beta_sigmas": "Beta",
}


def provenance_of(
    pipeline: Any,
    arguments: Mapping[str, Any],
    request: Request,
    *,
    seed: int,
    steps_run: int,
    model: str,
    settings: Settings,
) -> Provenance:
    """Returns the record of one sample.

    Args:
        pipeline: The pipeline, with the scheduler that made the sample.
        arguments: What it was called with, apart from the prompt.
        request: The request that asked for this sample, and not its whole batch.
        seed: The sample's own seed.
        steps_run: How many steps the pipeline reported, or 0 if it reported none.
        model: The model, as the user named it.
        settings: The stage's settings.
    """
    defaults = {name: parameter.default for name, parameter in parameters_of(pipeline).items()}
    values = {**defaults, **request.options, **arguments, "prompt": request.prompt}
    # An edit runs only some of the steps that it is asked for, but needs that number to repeat.
    steps = values.get("num_inference_steps")
    has_schedule = any(arguments.get(name) is not None for name in ("timesteps", "sigmas"))
    if has_schedule or not isinstance(steps, int):
        steps = steps_run or None
    # Of the other options only numbers are kept, since any text may be a path or a prompt.
    names = dict.fromkeys([*_RECORDED_DEFAULTS, *sorted(request.options)])
    numbers = {
        name: values[name]
        for name in names
        if isinstance(values.get(name), int | float) and name not in _NOT_RECORDED
    }
    requested_loras = request.options.get("lora")
    loras = settings.lora if requested_loras is None else parse_loras(requested_loras)
    scheduler = getattr(pipeline, "scheduler", None)
    config = getattr(scheduler, "config", {})
    return Provenance(
        model=public_name(model),
        seed=seed,
        steps=steps,
        sampler=None if scheduler is None else _sampler_name(type(scheduler).__name__, config),
        schedule=_schedule_name(scheduler),
        options=numbers,
        loras=tuple((public_name(lora.path), lora.scale) for lora in loras),
        components=_component_names(settings),
        prompts={
            name: text
            for name, text in values.items()
            if _PROMPT_NAME.fullmatch(name) and isinstance(text, str) and text
        },
    )


def _sampler_name(class_name: str, config: Mapping[str, Any]) -> str:
    if class_name == "DPMSolverMultistepScheduler" and config["algorithm_type"] in _DPM_SOLVERS:
        return _DPM_SOLVERS[config["algorithm_type"]].format(order=config["solver_order"])
    if class_name == "PNDMScheduler":
        return "PLMS" if config["skip_prk_steps"] else "PNDM"
    return _SAMPLERS.get(class_name, class_name)


def _schedule_name(scheduler: Any) -> str | None:
    # A config may keep keys from a scheduler of another kind, which this one does not read.
    known_keys = inspect.signature(type(scheduler).__init__).parameters
    config = getattr(scheduler, "config", {})
    names = (name for key, name in _SCHEDULES.items() if key in known_keys and config.get(key))
    return next(names, None)


def _component_names(settings: Settings) -> dict[str, str]:
    sources = {
        **settings.quantized_files,
        **settings.components,
        "ip_adapter": [adapter.path for adapter in settings.ip_adapter],
        "textual_inversion": [inversion.path for inversion in settings.textual_inversion],
    }
    return {
        name: ", ".join(map(public_name, [source] if isinstance(source, str) else source))
        for name, source in sources.items()
        if source
    }
