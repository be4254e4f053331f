"""Turns the media among a job's options into named files for its store, and back.

A picture is stored under its option's name, and one of several as `pictures/NAME/NUMBER`. Videos
and sounds are stored undecoded, as `files/NAME`, or as `references/NUMBER` for that option.
"""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from omni_core.media.images import decode_image, encode_image

INPUT_UPLOAD = "input_reference"
"""The name of the one upload that is the request's input. The others are options."""

_REFERENCES = "references"


def take_uploads(options: dict[str, Any]) -> dict[str, bytes]:
    """Removes the media from `options`, and returns it as files."""
    files = {}
    for index, data in enumerate(options.pop(_REFERENCES, ())):
        files[f"{_REFERENCES}/{index:02}"] = data
    for name, value in list(options.items()):
        if isinstance(value, Image.Image):
            files[name] = _as_png(value)
        elif isinstance(value, bytes):
            files[f"files/{name}"] = value
        elif isinstance(value, list) and value and isinstance(value[0], Image.Image):
            for index, image in enumerate(value):
                files[f"pictures/{name}/{index:02}"] = _as_png(image)
        else:
            continue
        del options[name]
    return files


def restore_uploads(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Returns the options that `take_uploads` removed."""
    options: dict[str, Any] = {}
    for path, data in sorted(files.items()):
        match path.split("/"):
            case ["files", name]:
                options[name] = data
            case ["pictures", name, _]:
                options.setdefault(name, []).append(decode_image(data))
            case ["references", _]:
                options.setdefault(_REFERENCES, []).append(data)
            case _:
                options[path] = decode_image(data)
    return options


def _as_png(image: Image.Image) -> bytes:
    """Encodes a picture with its transparency, which has a meaning in a mask."""
    return encode_image(image.convert("RGBA" if image.has_transparency_data else "RGB"))
