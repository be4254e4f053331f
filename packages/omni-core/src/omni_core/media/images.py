"""Reads, fits and writes pictures."""

import io
import math
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from omni_core.api import InputError, Provenance
from omni_core.media import heic
from omni_core.media.color import is_deep, to_8_bits, to_srgb
from omni_core.media.files import is_pipe
from omni_core.media.metadata import ProvenanceLevel, exif_block, parameters_text
from omni_core.options.diffusion import MAX_SIDE
from omni_core.plugin.errors import summarize

# Bytes may come from a client, so they get only well-tried decoders. EPS would start Ghostscript.
_FORMATS_OF_BYTES = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    RuntimeError,
    struct.error,
)
_APPEARANCE_KEYS = ("transparency", "icc_profile")
_SHEET_CELL = 128
_SHEET_SIDE = 4096
_GAP = 4


class TooManyPixelsError(InputError):
    """A picture is so large that Pillow will not open it."""


def read_image(source: object) -> Image.Image:
    """Returns an upright 8-bit sRGB picture, with white behind whatever was transparent.

    The source is a path, a file's bytes or a PIL image, and never a URL.
    """
    return _on_background(_read_within_limit(source), "white")


def read_with_transparency(source: object) -> Image.Image:
    """Returns what `read_image` does, but in mode RGBA, and with its transparency."""
    return _read_within_limit(source)


def read_mask(source: object) -> Image.Image:
    """Returns an inpainting mask in mode L, where white means repaint, from any image source.

    Strokes on a transparent layer mean only the strokes. If all that is painted is black, which
    means keep, then what is transparent is to be repainted.
    """
    image = _read_within_limit(source)
    mask = _on_background(image, "black").convert("L")
    if mask.getbbox() is None:
        return _on_background(image, "white").convert("L")
    return mask


def fit_image(image: Image.Image, width: int, height: int) -> Image.Image:
    """Crops to the shape about the centre and resizes, so that nothing is stretched."""
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)


def shrink_image(image: Image.Image, max_pixels: int) -> Image.Image:
    """Returns a picture in the same shape, with at most `max_pixels` and `MAX_SIDE` a side."""
    scale = min(math.sqrt(max_pixels / (image.width * image.height)), MAX_SIDE / max(image.size))
    width, height = (max(int(side * scale), 1) for side in image.size)
    # Pillow cannot blend a palette's colours, or one that stands for transparency.
    blendable = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return blendable.resize((width, height), Image.Resampling.LANCZOS)


def decode_image(source: object) -> Image.Image:
    """Returns the picture as a viewer shows it: upright, 8-bit and sRGB, with its transparency."""
    with _open_image(source) as image:
        displayed = ImageOps.exif_transpose(to_8_bits(image) if is_deep(image) else image)
        if profile := displayed.info.pop("icc_profile", None):
            displayed = to_srgb(displayed, profile)
            displayed.info.pop("icc_profile", None)
        return displayed


def image_size(source: object) -> tuple[int, int]:
    """Returns the width and height as stored, from the header alone."""
    with _open_image(source) as image:
        return image.size


def is_image(source: object) -> bool:
    """Says whether it is a picture, and not a sound or a video. It reads only the header."""
    if is_pipe(source):
        return False  # It can be read only once.
    try:
        with _open_image(source) as image:
            return image.format != "MPEG"  # Pillow recognises this video, but cannot decode it.
    except TooManyPixelsError:
        raise
    except InputError:
        return False


@contextmanager
def _open_image(source: object) -> Iterator[Image.Image]:
    """Opens a picture without decoding it. Decoding errors in the block become `InputError` too."""
    try:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, bytes):
            Image.init()
            formats = [name for name in _FORMATS_OF_BYTES if name in Image.OPEN]
            with _open_content(source, formats) as image:
                yield image
        elif isinstance(source, str | os.PathLike):
            with _open_path(Path(source).expanduser()) as image:
                yield image
        else:
            type_name = type(source).__name__
            raise InputError(f"Give a picture as a path, bytes or a PIL image, not a {type_name}.")
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise TooManyPixelsError("The picture has too many pixels. Shrink it.") from error
    except _DECODING_ERRORS as error:
        name = f" {source}" if isinstance(source, str | os.PathLike) else ""
        raise InputError(
            f"Could not read the picture{name} ({summarize(error)}). Give a PNG, JPEG or WebP."
        ) from error


def _open_path(path: Path) -> Image.Image:
    with path.open("rb") as file:
        head = file.read(heic.HEAD_BYTES)
        if heic.is_heic(head) or not file.seekable():  # A pipe cannot be opened again.
            return _open_content(head + file.read())
    return Image.open(path)


def _open_content(content: bytes, formats: list[str] | None = None) -> Image.Image:
    if heic.is_heic(content):
        return heic.HeicImage(io.BytesIO(content))
    return Image.open(io.BytesIO(content), formats=formats)


def _read_within_limit(source: object) -> Image.Image:
    with _open_image(source) as image:
        if max(image.size) > MAX_SIDE:
            raise InputError(f"The input picture is {image.size}. Shrink it to {MAX_SIDE} a side.")
        return decode_image(image).convert("RGBA")


def _on_background(image: Image.Image, color: str) -> Image.Image:
    """Returns an RGB picture, with `color` behind whatever was transparent."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, color), image.convert("RGBA"))
    return image.convert("RGB")


def write_image(
    image: Image.Image,
    path: Path,
    provenance: Provenance | None = None,
    level: ProvenanceLevel | None = None,
) -> None:
    """Writes in the format that the path's suffix names."""
    format = Image.registered_extensions()[path.suffix.lower()].lower()
    _save(image, path, format, provenance, level, quality=95)


def encode_image(
    image: Image.Image,
    format: str = "png",
    quality: int = 100,
    provenance: Provenance | None = None,
    level: ProvenanceLevel | None = None,
) -> bytes:
    """Returns a file's bytes. `format` is png, jpeg or webp."""
    file = io.BytesIO()
    settings = {"compress_level": 3} if format == "png" else {"quality": quality}
    _save(image, file, format, provenance, level, **settings)
    return file.getvalue()


def _save(
    image: Image.Image,
    file: Path | io.BytesIO,
    format: str,
    provenance: Provenance | None,
    level: ProvenanceLevel | None,
    **settings: Any,
) -> None:
    image = _on_background(image, "white") if format == "jpeg" else image.copy()
    # A picture that was derived from an input has its comments too, and Pillow would write some.
    image.info = {key: value for key, value in image.info.items() if key in _APPEARANCE_KEYS}
    if format != "png":
        settings["exif"] = exif_block(provenance, level, image.size)
    elif text := parameters_text(provenance, level, image.size):
        settings["pnginfo"] = PngInfo()
        settings["pnginfo"].add_text("parameters", text)
    image.save(file, format, **settings)


def contact_sheet(images: Sequence[Image.Image]) -> Image.Image:
    """Lays pictures out in a grid. Tiny ones grow by a whole factor, and a huge grid is shrunk."""
    columns = math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    side = max(images[0].size)
    zoom = min(max(_SHEET_CELL // side, 1), _SHEET_SIDE / (columns * side))
    width, height = (max(int(length * zoom), 1) for length in images[0].size)
    method = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.LANCZOS
    size = (columns * (width + _GAP) + _GAP, rows * (height + _GAP) + _GAP)
    sheet = Image.new("RGB", size, "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        corner = (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP))
        sheet.paste(_on_background(image.resize((width, height), method), "white"), corner)
    return sheet
