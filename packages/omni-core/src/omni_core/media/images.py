"""Reads and writes pictures."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from omni_core.api import InputError
from omni_core.config.options import MAX_SIDE
from omni_core.plugin.errors import summarize

_SHEET_CELL = 128
_SHEET_SIDE = 4096
_GAP = 4


def read_image(source: object) -> Image.Image:
    """An upright RGB picture from a PIL image or a file. Never a URL."""
    if not isinstance(source, Image.Image | str | os.PathLike):
        raise InputError(f"Give a picture as a path or a PIL image, not a {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _to_rgb(source)
        with Image.open(source) as picture:
            return _to_rgb(picture)
    except InputError:
        raise
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Could not read the picture {source} ({summarize(error)}). Give a PNG, JPEG or WebP."
        ) from error


def _to_rgb(picture: Image.Image) -> Image.Image:
    if max(picture.size) > MAX_SIDE:
        raise InputError(f"The input picture is {picture.size}. Shrink it to {MAX_SIDE} a side.")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow's conversion clips these to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def write_image(image: Image.Image, path: Path) -> None:
    jpeg = path.suffix.lower() in (".jpg", ".jpeg")
    (image.convert("RGB") if jpeg else image).save(path, quality=95)


def contact_sheet(images: Sequence[Image.Image]) -> Image.Image:
    """A grid. Tiny pictures are enlarged by a whole factor, and a huge grid is shrunk."""
    columns = math.ceil(math.sqrt(len(images)))
    rows, side = math.ceil(len(images) / columns), max(images[0].size)
    zoom = min(max(_SHEET_CELL // side, 1), _SHEET_SIDE / (columns * side))
    width, height = (max(int(length * zoom), 1) for length in images[0].size)
    method = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.LANCZOS
    size = (columns * (width + _GAP) + _GAP, rows * (height + _GAP) + _GAP)
    sheet = Image.new("RGB", size, "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        corner = (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP))
        sheet.paste(image.resize((width, height), method), corner)
    return sheet
