"""Decodes references from local files or bytes. diffusers' own loader would fetch URLs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers.modular_pipelines.minimax_h3 import references as stock
from PIL import Image

from omni_core.api import Audio, InputError, Video
from omni_core.families.minimax_h3.pipeline import FPS
from omni_core.media.audio import read_stereo
from omni_core.media.images import is_image, read_image
from omni_core.media.video import read_video, tracks_of

MAX_OF_KIND = {"image": 9, "video": 3, "audio": 3}
MAX_REFERENCES = 12


def check(sources: Sequence[object]) -> None:
    """Refuses too many references, or unreadable ones. It reads only their headers."""
    if len(sources) > MAX_REFERENCES:
        raise InputError(f"There are {len(sources)} references. Give at most {MAX_REFERENCES}.")
    kinds = [_kind_of(source) for source in sources]
    for kind, limit in MAX_OF_KIND.items():
        count = kinds.count(kind)
        if count > limit:
            raise InputError(f"There are {count} {kind} references. Give up to {limit}.")
    if set(kinds) == {"audio"}:
        raise InputError("A sound cannot be the only reference. Add a picture or a video.")


def decode(source: Any, frames: int, rate: int) -> Any:
    """Returns a reference as diffusers takes it, for a clip of `frames` frames.

    As the model does, it takes no more of a video or a sound than the clip's own length.
    """

    def sound() -> torch.Tensor:
        return torch.from_numpy(read_stereo(source, rate, frames / FPS))

    kind = _kind_of(source)
    if kind == "image":
        return stock.MiniMaxH3ImageReference(image=read_image(source))
    if kind == "audio":
        return stock.MiniMaxH3AudioReference(audio=sound())
    if isinstance(source, Video):
        return stock.MiniMaxH3VideoReference(frames=list(source.frames), fps=source.fps)
    return stock.MiniMaxH3VideoReference(
        frames=read_video(source, FPS, frames),
        audio=sound() if tracks_of(source).has_audio else None,
    )


def _kind_of(source: object) -> str:
    if isinstance(source, Image.Image):
        return "image"
    if isinstance(source, Video):
        return "video"
    if isinstance(source, Audio):
        return "audio"
    if not isinstance(source, bytes | str | Path):
        raise InputError(
            "Give a reference as a path, bytes, a PIL image, a Video or an Audio, not a "
            f"{type(source).__name__}."
        )
    if is_image(source):
        return "image"
    try:
        return "video" if tracks_of(source).has_video else "audio"
    except InputError as error:
        raise InputError(
            f"Could not read a reference. {error} A reference is a picture such as PNG or JPEG, a "
            "video such as MP4, or a sound such as WAV."
        ) from error
