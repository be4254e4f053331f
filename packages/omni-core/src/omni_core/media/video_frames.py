"""Converts between a codec's frames and upright sRGB pictures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# The numbers of ITU-T H.273, which FFmpeg uses.
_BT709_PRIMARIES, _BT2020_PRIMARIES, _DCI_P3_PRIMARIES, _DISPLAY_P3_PRIMARIES = 1, 9, 11, 12
_SRGB_TRANSFER, _PQ_TRANSFER, _HLG_TRANSFER = 13, 16, 18

# From linear light in a wide gamut to linear sRGB.
_FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_FROM_DCI_P3 = [[1.1575, -0.1550, -0.0026], [-0.0415, 1.0456, -0.0041], [-0.0181, -0.0786, 1.0966]]
_FROM_DISPLAY_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
_GAMUTS = {
    _BT2020_PRIMARIES: _FROM_BT2020,
    _DCI_P3_PRIMARIES: _FROM_DCI_P3,
    _DISPLAY_P3_PRIMARIES: _FROM_DISPLAY_P3,
}
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_DISPLAY_GAMMA = 2.4
_WHITE_NITS, _HLG_PEAK_NITS, _PQ_PEAK_NITS = 203, 1000, 10000  # ITU-R BT.2408 and BT.2100.
_KNEE = 0.7  # HDR's light is kept up to this share of white, and compressed above it.
_WIDEST_PIXEL = 4
_HD_HEIGHT = 720


def to_rgb(frame: Any, sample_aspect_ratio: Any) -> NDArray[np.uint8]:
    """Returns a frame as a player shows it, as [height, width, 3].

    This follows its colour matrix, range, gamut, pixel shape and display matrix.
    """
    aspect = float(sample_aspect_ratio or 1)
    is_plausible = 1 / _WIDEST_PIXEL <= aspect <= _WIDEST_PIXEL
    width = max(round(frame.width * aspect), 1) if is_plausible else frame.width
    if frame.color_primaries in _GAMUTS or frame.color_trc in (_PQ_TRANSFER, _HLG_TRANSFER):
        values = frame.reformat(width, format="rgb48le").to_ndarray()
        pixels = _to_standard_gamut(values, frame.color_primaries, frame.color_trc)
    else:
        pixels = frame.reformat(width, format="rgb24").to_ndarray()
    return _upright(pixels, frame.side_data.get("DISPLAYMATRIX"))


def _to_standard_gamut(
    values: NDArray[np.uint16], primaries: int, transfer: int
) -> NDArray[np.uint8]:
    """Converts wide-gamut or HDR pixels to 8 bits in sRGB's gamut.

    PyAV can do this too, but takes seconds to begin, and moves colours that sRGB can show.
    """
    light = _to_light(np.linspace(0, 1, 2**16), transfer).astype(np.float32)[values]
    if transfer == _HLG_TRANSFER:  # It records the scene's light, which a display makes steeper.
        light *= (light @ _BT2020_LUMA)[..., None] ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS)
    if primaries in _GAMUTS:
        light = light @ np.array(_GAMUTS[primaries], np.float32).T
    is_hdr = transfer in (_PQ_TRANSFER, _HLG_TRANSFER)
    if is_hdr:  # The curve of FFmpeg's tonemap=mobius.
        peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
        light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
    light = light.clip(0, 1)
    if is_hdr or transfer == _SRGB_TRANSFER:
        signal = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    else:
        signal = light ** (1 / _DISPLAY_GAMMA)  # So greys stay as they do in BT.709 video.
    return np.asarray(np.rint(signal * 255), np.uint8)


def _to_light(signal: NDArray[Any], transfer: int) -> NDArray[Any]:
    """Returns linear light, by the transfer function of ITU-R BT.2100, sRGB or BT.1886."""
    if transfer == _PQ_TRANSFER:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        return np.asarray(ratio ** (1 / 0.1593017578125) * _PQ_PEAK_NITS / _WHITE_NITS)
    if transfer == _HLG_TRANSFER:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, upper)
    if transfer == _SRGB_TRANSFER:
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(signal**_DISPLAY_GAMMA)


def _upright(pixels: NDArray[np.uint8], display_matrix: Any) -> NDArray[np.uint8]:
    """Turns and mirrors, to the nearest quarter turn. (x, y) is shown at (ax + cy, bx + dy)."""
    if display_matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(display_matrix), np.int32)[:5].tolist()
    across, down = a, d
    if abs(b) > abs(a):
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    if down < 0:
        pixels = pixels[::-1]
    if across < 0:
        pixels = pixels[:, ::-1]
    return pixels


def to_yuv(image: Image.Image) -> Any:
    """Returns a frame for H.264, tagged as sRGB, in the matrix that players guess from its size.

    Few players take anything but 4:2:0, which needs even sides, so an odd side's edge is repeated.
    """
    import av
    from av.video.reformatter import ColorRange, Colorspace

    padding = [(0, image.height % 2), (0, image.width % 2), (0, 0)]
    pixels = np.pad(np.asarray(image.convert("RGB")), padding, mode="edge")
    is_hd = min(pixels.shape[:2]) >= _HD_HEIGHT
    frame = av.VideoFrame.from_ndarray(pixels).reformat(
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709 if is_hd else Colorspace.ITU601,
        dst_color_range=ColorRange.MPEG,
    )
    frame.color_primaries, frame.color_trc = _BT709_PRIMARIES, _SRGB_TRANSFER
    return frame
