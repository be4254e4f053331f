"""The fields that requests for pictures and for videos share."""

from typing import Annotated, Any

from pydantic import WithJsonSchema

from omni_core.options.diffusion import DiffusionOptions
from omni_core.options.request import RequestOptions
from omni_core.server.bodies import Body, ClosedObject, Name, option_field
from omni_core.server.provenance import ProvenanceField

MediaField = Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
"""An upload, a data URI or a URL, as `inputs.picture_field` takes it."""


class LoraChoice(ClosedObject):
    """A LoraChoice names a LoRA in the server's --lora-dir, and says how to apply it."""

    name: Name | None = None
    path: str | None = None
    scale: float | None = None
    component: Name | None = None


class DiffusionBody(Body):
    """A DiffusionBody asks for pictures or a video. Other fields go to the pipeline."""

    prompt: str | None = option_field(RequestOptions, "prompt")
    size: str | None = option_field(DiffusionOptions, "size")
    width: int | None = option_field(DiffusionOptions, "width")
    height: int | None = option_field(DiffusionOptions, "height")
    negative_prompt: str | None = option_field(DiffusionOptions, "negative_prompt")
    num_inference_steps: int | None = option_field(DiffusionOptions, "num_inference_steps")
    guidance_scale: float | None = option_field(DiffusionOptions, "guidance_scale")
    true_cfg_scale: float | None = option_field(DiffusionOptions, "true_cfg_scale")
    flow_shift: float | None = option_field(DiffusionOptions, "flow_shift")
    lora: LoraChoice | list[LoraChoice | str] | str | None = None
    provenance: ProvenanceField = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    def options(self) -> dict[str, Any]:
        return super().options() | self.model_dump(include={"lora"}, exclude_none=True)
