"""Turns a pipeline's output into typed chunks, after checking that it is what was asked for."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from omni_core.api import Audio, Chunk, InputError, Notice, OmniError, Picture, Video
from omni_core.options.media_arguments import makes_video
from omni_core.stages.diffusion.frames import FramesOnDisk
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.stages.diffusion.sizes import Canvas

DEFAULT_FPS = 16
_DIMENSIONS_OF_ONE_PICTURE = 3
_DIMENSIONS_OF_ONE_VIDEO = 4
_SAFETY_FIELDS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


class NotFiniteError(OmniError):
    """A model's output has NaNs or infinities."""


def chunks_of(
    output: Any,
    pipeline: Any,
    samples: range,
    options: Mapping[str, Any],
    fps: float,
    canvas: Canvas | None = None,
    kept_frames: int | None = None,
) -> list[Chunk]:
    """Returns the pictures, videos and sounds in a pipeline's output, numbered by `samples`.

    A video is cut to `kept_frames`, with its sound. It refuses a result whose size or length is
    then not the one in `options`.
    """
    chunks: list[Chunk] = []
    output = _batched(output, pipeline)
    kept_seconds = None
    for sample, views in _paired(samples, _pictures_by_sample(output, pipeline)):
        for pixels in views:
            image = _watermarked(picture(pixels, options, canvas), pipeline)
            chunks.append(Picture(sample=sample, image=image))
    for sample, clip in _field(output, samples, "frames", "videos", "video"):
        frames: Sequence[Image.Image] = clip
        if not isinstance(clip, FramesOnDisk):  # Those were converted as they were decoded.
            frames = [picture(frame, options, canvas) for frame in clip]
        if kept_frames is not None and len(frames) > kept_frames:
            frames, kept_seconds = frames[:kept_frames], kept_frames / fps
        if options.get("num_frames", len(frames)) != len(frames):
            raise InputError(
                f"This model made {len(frames)} frames in place of {options['num_frames']}. "
                "Ask for that many."
            )
        chunks.append(Video(sample=sample, frames=frames, fps=fps))
    for sample, sound in _field(output, samples, "audios", "audio", "sound"):
        waveform = np.atleast_2d(finite(sound))
        rate = sample_rate_of(pipeline)
        if kept_seconds is not None:
            waveform = waveform[:, : round(kept_seconds * rate)]
        chunks.append(Audio(sample=sample, waveform=waveform, sample_rate=rate))
    if not chunks:
        raise InputError(
            f"{type(pipeline).__name__} makes no pictures, video or sound. Call it directly, "
            "after optimize()."
        )
    return chunks


def flag_notices(output: Any, seeds: Sequence[int]) -> dict[int, Notice]:
    """Returns a notice for each sample that a safety checker flagged, by its place in the batch."""
    notices = {}
    for field in _SAFETY_FIELDS:
        flags = getattr(output, field, None)
        if flags is None:
            continue
        for index, is_flagged in enumerate(flags):
            if is_flagged:
                message = (
                    f"The model's safety checker flagged the picture with seed {seeds[index]}, "
                    "and made it black. Try another prompt or seed."
                )
                notices[index] = Notice(code="content_flagged", message=message)
    return notices


def _batched(output: Any, pipeline: Any) -> Any:
    """Wraps the output of a pipeline that returns its one video without a batch dimension."""
    video = _first_field(output, "frames", "videos", "video")
    if hasattr(output, "images") and makes_video(parameters_of(pipeline)):
        video = output.images
    if getattr(video, "ndim", 0) != _DIMENSIONS_OF_ONE_VIDEO:
        return output
    sound = getattr(output, "sound", None)
    return SimpleNamespace(video=[video], sound=None if sound is None else [sound])


def _pictures_by_sample(output: Any, pipeline: Any) -> Sequence[Sequence[Any]]:
    """Returns each sample's pictures. Most have one, and some have views, layers or maps."""
    if (maps := getattr(output, "prediction", None)) is not None:  # Marigold's, of one input.
        are_normals = pipeline.config.get("prediction_type") == "normals"
        return [(maps + 1) / 2 if are_normals else maps]
    if hasattr(output, "rgb"):
        return list(zip(output.rgb, output.depth, strict=True))
    return [
        item if getattr(item, "ndim", 0) > _DIMENSIONS_OF_ONE_PICTURE else [item]
        for item in _first_field(output, "images", "image")
    ]


def _watermarked(image: Image.Image, pipeline: Any) -> Image.Image:
    """Adds a checkpoint's visible watermark, which its pipeline puts only on PIL output."""
    watermarker = getattr(pipeline, "watermarker", None)
    if watermarker is None:
        return image
    trained_side = None if hasattr(pipeline, "vae") else pipeline.unet.config.sample_size
    marked: Image.Image = watermarker.apply_watermark([image], trained_side)[0]
    return marked


def _field(output: Any, samples: range, *names: str) -> Iterator[tuple[int, Any]]:
    """Pairs the samples with the items of the first of these fields that the output has."""
    return _paired(samples, _first_field(output, *names))


def _first_field(output: Any, *names: str) -> Any:
    values = (getattr(output, name, None) for name in names)
    return next((value for value in values if value is not None), ())


def _paired(samples: range, batch: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    if len(batch) not in (0, len(samples)):
        raise InputError(
            f"The pipeline made {len(batch)} samples for {len(samples)} seeds. Give each option "
            "one value, and use `n` for more samples."
        )
    return zip(samples, batch, strict=False)


def finite(values: Any) -> NDArray[np.float32]:
    """Returns the values as a float32 array, or raises NotFiniteError."""
    array = np.asarray(values.float().cpu() if torch.is_tensor(values) else values, np.float32)
    if not np.isfinite(array).all():
        raise NotFiniteError(
            "The model's output has NaNs or infinities. Try --dtype float32, and check the weights."
        )
    return array


def picture(pixels: Any, options: Mapping[str, Any], canvas: Canvas | None = None) -> Image.Image:
    """Returns a PIL image of pixels from 0 to 1, without the canvas's padding.

    It refuses a picture whose size is not the one in `options`.
    """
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


def sample_rate_of(pipeline: Any) -> int:
    """Returns the sample rate of the sound that a pipeline reads and makes."""
    for component in ("vocoder", "sound_tokenizer", "audio_vae", "vae", "unet"):
        config = getattr(getattr(pipeline, component, None), "config", None)
        for name in ("output_sampling_rate", "sampling_rate", "sample_rate"):
            if rate := getattr(config, name, None):
                return int(rate)
    raise OmniError(
        f"{type(pipeline).__name__} does not state its sample rate. Call it directly, after "
        "optimize()."
    )
