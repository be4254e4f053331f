"""Gives Cosmos3 Edge its makers' defaults, in place of those that its class has for Cosmos3."""

from collections.abc import Mapping
from typing import Any

from omni_core.families.cosmos3_edge import ACTIVATION
from omni_core.internals.pipeline_traits import PipelineTraits

_VIDEO = {
    "width": 832,
    "height": 480,
    "num_frames": 121,
    "num_inference_steps": 50,
    "guidance_scale": 5.0,
}
_PICTURE = {"width": 640, "height": 640, "num_inference_steps": 50, "guidance_scale": 4.0}


def _default_options(config: Mapping[str, Any], options: Mapping[str, Any]) -> Mapping[str, Any]:
    if config.get("hidden_act") != ACTIVATION:
        return {}
    if "action" in options:  # The pipeline then takes its size and its length from the action.
        return {}
    return _PICTURE if options.get("num_frames") == 1 else _VIDEO


PIPELINE_TRAITS = {"Cosmos3OmniPipeline": PipelineTraits(default_options=_default_options)}
