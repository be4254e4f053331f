"""The options that diffusion models have in common. `options.signature` adds a pipeline's own."""

from typing import Any

from omni_core.options.http import (
    MAX_SERVED_NAME,
    MAX_SERVED_NUMBER,
    Counts,
    HttpRule,
    ServerLength,
    ServerRange,
    Upload,
)
from omni_core.options.model import MAX_TEXT_LENGTH, option
from omni_core.options.request import DenoisingOptions

MAX_SIDE = 8192
MAX_FRAMES = 10_000
MAX_SERVED_TOKENS = 2048
"""The most tokens that a client may ask a pipeline's text encoder to read or write."""

_SERVED_GUIDANCE = ServerRange(-100, 100)


class DiffusionOptions(DenoisingOptions):
    """DiffusionOptions are the usual options of a model that makes pictures, video or sound.

    A pipeline refuses those that it does not have.
    """

    subject = "diffusion"

    size: str | None = option(
        "The width and the height together, in pixels",
        ServerLength(MAX_SERVED_NAME),
        values_text="WIDTHxHEIGHT, such as 512x512",
        default_text="the model's",
    )
    width: int | None = option(
        "The width in pixels, which is refused if the model would round it",
        default_text="the model's",
        ge=1,
        le=MAX_SIDE,
    )
    height: int | None = option(
        "The height in pixels, which is refused if the model would round it",
        default_text="the model's",
        ge=1,
        le=MAX_SIDE,
    )
    num_frames: int | None = option(
        "How many frames the video has",
        Counts("frames"),
        default_text="that of a video to edit, or else the model's",
        ge=1,
        le=MAX_FRAMES,
    )
    fps: float | None = option(
        "The video's frame rate",
        default_text="the input video's, or else the model's, or else 16",
        ge=0.01,
        le=1000,
    )
    negative_prompt: str | None = option(
        "What the result should not show, which is refused if the model would ignore it",
        max_length=MAX_TEXT_LENGTH,
    )
    guidance_scale: float | None = option(
        "How closely the result follows the prompt", _SERVED_GUIDANCE, default_text="the model's"
    )
    true_cfg_scale: float | None = option(
        "The scale of classifier-free guidance, for a model with distilled guidance",
        _SERVED_GUIDANCE,
        default_text="the model's",
    )
    strength: float | None = option(
        "How far an edit may depart from its input image or video",
        ServerRange(0, 1),
        default_text="the model's",
    )
    mask_image: Any = option(
        "A mask that is white where the input image should be repainted",
        Upload("image"),
        values_text="an image",
    )
    max_sequence_length: int | None = option(
        "How many tokens of the prompt the text encoder reads",
        ServerRange(1, MAX_SERVED_TOKENS),
        default_text="the model's",
    )
    scheduler: str | None = option(
        "The scheduler, as a short name such as ddim, euler, dpm++ or unipc, or a diffusers class",
        default_text="the model's",
        max_length=MAX_TEXT_LENGTH,
    )
    # A family may allow any shift over 0, so it is the scheduler's code that holds it to 100.
    flow_shift: float | None = option(
        "The timestep shift of a flow-matching model, which replaces one that follows the size. "
        "A stock pipeline takes from 0.01 to 100",
        ServerRange(0, MAX_SERVED_NUMBER),
        default_text="the model's",
        gt=0,
    )
    partial_images: int | None = option(
        "How many rough previews of each picture are sent while it is denoised",
        default_text="0",
        ge=0,
        le=3,
    )
    lora: Any = option(
        "The LoRAs to apply to this request alone",
        Upload("lora"),
        values_text="a path, a mapping with `path` and `scale`, or a list of them",
    )
    ip_adapter_scale: Any = option(
        "How strongly `ip_adapter_image` guides the result",
        HttpRule(forms=frozenset({"numbers", "structure"}), range=ServerRange(-100, 100)),
        values_text="a number, one for each IP-Adapter, or a mapping by block",
        default_text="the adapter's",
    )
