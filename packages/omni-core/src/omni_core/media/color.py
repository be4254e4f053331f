"""Brings a picture's values to what models are trained on: 8 bits a channel, in sRGB."""

import io

import numpy as np
from PIL import Image, ImageCms

_WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_FLOAT_OVERSHOOT = 1.5  # Sharpening and resampling push floats somewhat past white.
_NEARLY_BLACK = 1 / 16
_PROFILE_MODES = {"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L"}
_BITS_PER_SAMPLE = 258  # A TIFF tag.
_SAMPLE_FORMAT = 339  # A TIFF tag.
_UNSIGNED = 1  # A value of _SAMPLE_FORMAT.


def is_deep(image: Image.Image) -> bool:
    """Says whether it is grey with over 8 bits. Pillow itself reduces deep colour as it decodes."""
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def to_8_bits(image: Image.Image) -> Image.Image:
    """Scales a deep grey picture, which Pillow's own conversion would clip to white or black."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_BITS_PER_SAMPLE, (0,))[0]
    if bits == 32 and tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
        values = values.view(np.uint32)  # Pillow holds them as signed.
    finite = values[np.isfinite(values)] if image.mode == "F" else values
    lowest, highest = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if bits == 12:
        black, white = 0.0, 2.0**12 - 1
    elif -lowest > highest * _NEARLY_BLACK and lowest < highest:  # Signed data has no black level.
        black, white = lowest, highest
    else:
        black, white = 0.0, _white_level(highest, image.mode == "F")
    with np.errstate(over="ignore"):
        scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    grey = Image.fromarray(np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8))
    grey.info = dict(image.info)
    transparent_value = grey.info.pop("transparency", None)
    if transparent_value is not None:
        grey.putalpha(Image.fromarray(values != transparent_value).convert("L"))
    return grey


def _white_level(highest: float, is_float: bool) -> float:
    """Guesses the value of white from the brightest pixel.

    Files seldom say how much of their range is in use: 12-bit cameras write 16-bit files.
    """
    if is_float and highest <= _FLOAT_OVERSHOOT:
        return 1
    if is_float and 255 < highest <= 255 * _FLOAT_OVERSHOOT:
        return 255
    level = next((level for level in _WHITE_LEVELS if highest <= level), highest)
    return highest if 0 < highest < level * _NEARLY_BLACK else level


def to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """Converts from an ICC profile, and keeps any transparency."""
    mode = _PROFILE_MODES.get(image.mode, "RGB")
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(icc_profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.BLACKPOINTCOMPENSATION,
        )
    except (OSError, ImageCms.PyCMSError):
        return image  # Viewers also ignore a profile that is broken, or is for other channels.
    converted = transform.apply((rgba or image).convert(mode))
    if rgba:
        converted.putalpha(rgba.getchannel("A"))
    return converted
