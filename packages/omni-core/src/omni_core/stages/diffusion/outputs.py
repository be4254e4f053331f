"""Turns a pipeline's output into typed chunks, after checking that it is what was asked for."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from omni_core.api import Audio, Chunk, InputError, Notice, OmniError, Picture, Video
from omni_core.stages.diffusion.frames import Frames
from omni_core.stages.diffusion.sizes import Canvas

DEFAULT_FPS = 16
_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


class NotFiniteError(OmniError):
    pass


def chunks_of(
    output: Any,
    pipeline: Any,
    samples: range,
    options: Mapping[str, Any],
    fps: float,
    canvas: Canvas | None = None,
) -> list[Chunk]:
    chunks: list[Chunk] = []
    if getattr(video := getattr(output, "video", None), "ndim", 0) == 4:  # One sample, unbatched.
        sound = getattr(output, "sound", None)
        output = SimpleNamespace(video=[video], sound=None if sound is None else [sound])
    for sample, pixels in _field(output, samples, "images"):
        chunks.append(Picture(sample=sample, image=picture(pixels, options, canvas)))
    for sample, clip in _field(output, samples, "frames", "videos", "video"):
        frames = clip if isinstance(clip, Frames) else [picture(f, options, canvas) for f in clip]
        if options.get("num_frames", len(frames)) != len(frames):
            raise InputError(
                f"This model made {len(frames)} frames in place of {options['num_frames']}. "
                "Ask for that many."
            )
        chunks.append(Video(sample=sample, frames=frames, fps=fps))
    for sample, sound in _field(output, samples, "audios", "audio", "sound"):
        waveform = np.atleast_2d(finite(sound))
        chunks.append(Audio(sample=sample, waveform=waveform, sample_rate=_sample_rate(pipeline)))
    if not chunks:
        raise InputError(
            f"{type(pipeline).__name__} makes no pictures, video or sound. Call it directly, "
            "after optimize()."
        )
    return chunks


def flag_notices(output: Any, seeds: Sequence[int]) -> dict[int, Notice]:
    """A notice for each sample, by its place in the batch, that a safety checker has flagged."""
    notices = {}
    for name in _FLAGS:
        flags = getattr(output, name, None)
        for index, is_flagged in enumerate(() if flags is None else flags):
            if is_flagged:
                message = (
                    f"The model's safety checker flagged the picture with seed {seeds[index]}, "
                    "and made it black. Try another prompt or seed."
                )
                notices[index] = Notice(code="content_flagged", message=message)
    return notices


def _field(output: Any, samples: range, *names: str) -> Iterator[tuple[int, Any]]:
    values = (getattr(output, name, None) for name in names)
    batch = next((value for value in values if value is not None), ())
    if len(batch) not in (0, len(samples)):
        raise InputError(
            f"The pipeline made {len(batch)} samples for {len(samples)} seeds. Give each option "
            "one value, and use `n` for more samples."
        )
    return zip(samples, batch, strict=False)


def finite(values: Any) -> NDArray[np.float32]:
    array = np.asarray(values.float().cpu() if torch.is_tensor(values) else values, np.float32)
    if not np.isfinite(array).all():
        raise NotFiniteError(
            "The model's output has NaNs or infinities. Try --dtype float32, and check the weights."
        )
    return array


def picture(pixels: Any, options: Mapping[str, Any], canvas: Canvas | None = None) -> Image.Image:
    if isinstance(pixels, Image.Image):
        image = pixels
    else:
        array = (finite(pixels).clip(0, 1) * 255).round().astype(np.uint8)
        image = Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)
    if canvas is not None:
        image = canvas.trim(image)
    asked = options.get("width", image.width), options.get("height", image.height)
    if image.size != asked:
        raise InputError(
            f"This model made {image.width}x{image.height} in place of {asked[0]}x{asked[1]}. "
            "Ask for that size."
        )
    return image


def _sample_rate(pipeline: Any) -> int:
    for part in ("vocoder", "sound_tokenizer", "audio_vae", "vae", "unet"):
        config = getattr(getattr(pipeline, part, None), "config", None)
        for name in ("output_sampling_rate", "sampling_rate", "sample_rate"):
            if rate := getattr(config, name, None):
                return int(rate)
    raise OmniError(
        f"{type(pipeline).__name__} does not state its sample rate. Call it directly, after "
        "optimize()."
    )
