"""Decodes references from local files or bytes. diffusers' own loader would fetch URLs."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers.modular_pipelines.minimax_h3 import references as stock
from PIL import Image

from omni_core.api import Audio, InputError, Video
from omni_core.media import audio
from omni_core.media.images import read_image
from omni_core.plugin.errors import summarize
from omni_core.stages.h3.pipeline import FPS

MOST = {"image": 9, "video": 3, "audio": 3}
MAX_REFERENCES = 12
MAX_VIDEO_PIXELS = 2**30
"""Of the frames that are used, together: 15 seconds of 1080p fit."""
MAX_FPS = 240
_PICTURES = ("PNG", "JPEG", "WEBP", "BMP")
_REMEDY = "Give a PNG, JPEG or WebP picture, a video such as MP4, or a sound such as WAV."


def check(sources: Sequence[object]) -> None:
    """Reads only their headers."""
    if len(sources) > MAX_REFERENCES:
        raise InputError(f"There are {len(sources)} references. Give at most {MAX_REFERENCES}.")
    kinds = list(map(_kind, sources))
    for kind, most in MOST.items():
        if kinds.count(kind) > most:
            raise InputError(f"There are {kinds.count(kind)} {kind} references. Give up to {most}.")
    if set(kinds) == {"audio"}:
        raise InputError("A sound cannot be the only reference. Add a picture or a video.")


def decode(source: Any, frames: int, rate: int) -> Any:
    """As the model does, it takes no more of a video or a sound than the clip's own length."""
    kind = _kind(source)
    if kind == "image":
        with _picture(source) as picture:
            try:
                picture.load()
            except (OSError, ValueError, SyntaxError) as error:
                raise _unreadable(error) from error
            return stock.MiniMaxH3ImageReference(image=read_image(picture))
    if kind == "audio":
        return stock.MiniMaxH3AudioReference(audio=_sound(source, frames / FPS, rate))
    if isinstance(source, Video):
        return stock.MiniMaxH3VideoReference(frames=list(source.frames), fps=source.fps)
    with _container(source) as container:
        pixels, has_sound = _frames(container, frames), bool(container.streams.audio)
    sound = _sound(source, frames / FPS, rate) if has_sound else None
    return stock.MiniMaxH3VideoReference(frames=pixels, audio=sound)


def _kind(source: object) -> str:
    if isinstance(source, Image.Image | Video | Audio):
        return {Video: "video", Audio: "audio"}.get(type(source), "image")
    if not isinstance(source, bytes | str | Path):
        raise InputError(
            "Give a reference as a path, bytes, a PIL image, a Video or an Audio, not a "
            f"{type(source).__name__}."
        )
    with suppress(OSError, ValueError), _picture(source):
        return "image"
    with _container(source) as container:
        return "video" if _moving(container) else "audio"


@contextmanager
def _picture(source: Any) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        yield source
        return
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
    try:
        with Image.open(file, formats=_PICTURES) as picture:
            yield picture
    except Image.DecompressionBombError:
        raise InputError("A reference picture has too many pixels. Shrink it.") from None


@contextmanager
def _container(source: Any) -> Iterator[Any]:
    import av

    options = {"format_whitelist": audio.FORMATS, "protocol_whitelist": "none"}
    try:
        with (
            io.BytesIO(source)
            if isinstance(source, bytes)
            else Path(source).expanduser().open("rb") as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            yield container
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise _unreadable(error) from error


def _unreadable(error: Exception) -> InputError:
    return InputError(f"Could not read a reference ({summarize(error)}). {_REMEDY}")


def _moving(container: Any) -> list[Any]:
    """An album's cover is a video stream too."""
    return [
        own for own in container.streams.video if not own.disposition & own.disposition.attached_pic
    ]


def _frames(container: Any, most: int) -> Any:
    """At the model's frame rate, dropping or repeating the frames that the stock block would."""
    stream, kept = _moving(container)[0], list[Any]()
    fps = float(stream.average_rate or stream.guessed_rate or 0)
    if not 0 < fps <= MAX_FPS:
        raise InputError(f"A reference video has {fps:g} frames a second. Give up to {MAX_FPS}.")
    for count, frame in enumerate(container.decode(stream), 1):
        repeats = min(math.floor(count * (FPS / fps) + 0.5), most) - len(kept)
        if (len(kept) + repeats) * frame.width * frame.height > MAX_VIDEO_PIXELS:
            raise InputError("A reference video has too many pixels. Shrink it to 1080p.")
        if repeats:
            turns = -round(frame.rotation / 90)
            kept += [np.rot90(frame.to_ndarray(format="rgb24"), turns)] * repeats
        if len(kept) == most:
            break
    return np.stack(kept)


def _sound(source: Any, seconds: float, rate: int) -> torch.Tensor:
    import soxr

    blocks, forms, length = [], set(), 0
    with audio.opened(source) as pieces:
        for samples, own in pieces:
            blocks.append(samples)
            forms.add((len(samples), own))
            if (length := length + samples.shape[1]) >= seconds * own:
                break
    if len(forms) != 1 or min(forms)[0] > 2 or not all(np.isfinite(b).all() for b in blocks):
        raise InputError("A reference's sound must be mono or stereo, at one rate. Convert it.")
    whole = np.concatenate(blocks, axis=1)[:, : int(seconds * own)]
    return torch.from_numpy(whole if own == rate else soxr.resample(whole.T, own, rate).T.copy())
