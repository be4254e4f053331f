"""How each pipeline calls its denoiser for the two branches of guidance.

Pipelines are named because their calls do not say enough: some, such as PAG's, double the batch
and then mix its halves inside attention.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Form = Callable[[Mapping[str, Any]], tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class CfgPlan:
    family: str
    pipelines: str
    """A pattern for their classes' names."""
    batched: str = ""
    """For one call on a doubled batch: the arguments with a row for each sample, latents first."""
    is_listed: bool = False
    """Whether a batch may be a list."""
    form: Form | None = None
    """For two calls: from the first one's arguments, its result, with latents for predictions."""
    between: tuple[str, ...] = ("__getitem__",)
    """What is done to that result before the second call. No scheduler steps with only these."""


def _like(*names: str) -> Form:
    return lambda given: tuple(given.get(name) for name in names)


_EDITS = "(Img2Img|Inpaint)?"
KNOWN = (
    CfgPlan(
        family="Stable Diffusion 1, 2 and XL",
        pipelines=f"StableDiffusion(XL)?{_EDITS}",
        batched="sample timestep encoder_hidden_states timestep_cond added_cond_kwargs",
    ),
    CfgPlan(
        family="Stable Diffusion 3",
        pipelines=f"StableDiffusion3{_EDITS}",
        batched="hidden_states timestep encoder_hidden_states pooled_projections",
    ),
    CfgPlan(family="Z-Image", pipelines=f"ZImage{_EDITS}", batched="x t cap_feats", is_listed=True),
    CfgPlan(
        family="LTX-2",
        pipelines="LTX2(ImageToVideo)?",
        batched="hidden_states audio_hidden_states encoder_hidden_states video_coords audio_coords "
        "audio_encoder_hidden_states encoder_attention_mask audio_encoder_attention_mask "
        "timestep audio_timestep sigma audio_sigma video_keyframes_mask",
        # Two more calls follow, for its other kinds of guidance.
        form=_like("hidden_states", "audio_hidden_states"),
        between=("float", "mul", "sub"),
    ),
    CfgPlan(family="Wan", pipelines="Wan(ImageToVideo)?", form=_like("hidden_states")),
    CfgPlan(
        family="Qwen-Image",
        pipelines=f"QwenImage({_EDITS}|Edit|EditPlus)",
        form=_like("hidden_states"),
    ),
    CfgPlan(family="Flux", pipelines=f"Flux({_EDITS}|Kontext)", form=_like("hidden_states")),
    CfgPlan(
        family="Cosmos3",
        pipelines="Cosmos3Omni",
        form=_like("vision_tokens", "sound_tokens", "action_tokens"),
        between=("mul", "zeros_like"),
    ),
)


def cfg_plan_of(kind: type) -> CfgPlan | None:
    name = kind.__name__ if kind.__module__.startswith("diffusers.") else ""
    return next((own for own in KNOWN if re.fullmatch(f"{own.pipelines}Pipeline", name)), None)
