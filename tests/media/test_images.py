"""Colour profiles, depths, orientation, masks and fitting."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from omni_core.api import InputError
from omni_core.media.images import decode_image, encode_image, fit_image, read_image, read_mask
from support.ffmpeg import ffmpeg, shown

RAMP = np.tile(np.arange(256), (4, 1))


def display_p3():
    """LittleCMS's sRGB profile, with the primaries of Apple's Display P3.icc."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.51512, 0.24120, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.15710, 0.06657, 0.78407),
    }
    for tag, xyz in primaries.items():
        [offset] = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def saved(image, format, **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def distance(image, expected):
    return np.abs(np.asarray(image).astype(int) - expected).max()


@pytest.mark.parametrize(
    ("format", "mode"),
    [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("TIFF", "RGB")],
)
def test_a_display_p3_photo_reaches_the_model_in_srgb(format, mode, tmp_path):
    photo = Image.new("RGB", (8, 8), (90, 180, 70)).convert(mode, palette=Image.Palette.ADAPTIVE)
    data = saved(photo, format, icc_profile=display_p3())
    (tmp_path / "photo").write_bytes(data)
    # The server decodes an upload, and its stage reads the result again.
    for source in (tmp_path / "photo", Image.open(io.BytesIO(data)), decode_image(data)):
        assert distance(read_image(source), (41, 183, 48)) <= (3 if format == "JPEG" else 1)
        assert "icc_profile" not in read_image(source).info


def test_a_profile_keeps_transparency_and_a_harmless_or_broken_one_changes_nothing():
    clear = saved(Image.new("RGBA", (2, 2), (90, 180, 70, 9)), "PNG", icc_profile=display_p3())
    assert decode_image(clear).getpixel((0, 0))[3] == 9
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"not a profile"):
        data = saved(Image.fromarray(noise), "PNG", icc_profile=profile)
        assert distance(read_image(data), noise) == 0
    grey = saved(Image.new("L", (2, 2), 99), "PNG", icc_profile=display_p3())
    assert distance(read_image(grey), 99) == 0


@pytest.mark.parametrize(
    ("format", "dtype", "black", "white"),
    [
        ("TIFF", "f4", 0, 1),
        ("TIFF", "f4", 0, 255),
        ("TIFF", "f4", 0, 65535),
        ("TIFF", "f4", -1, 1),
        ("TIFF", "i4", 0, 255),
        ("TIFF", "i4", 0, 65535),
        ("TIFF", "i4", 0, 2**31 - 1),
        ("TIFF", "i4", -1000, 3000),
        ("TIFF", ">u2", 0, 65535),
        ("TIFF", "u2", 0, 4095),
        ("PNG", "u2", 0, 4095),
        ("PNG", "u2", 0, 1023),
        ("PPM", "i4", 0, 65535),  # Pillow writes this as a 16-bit file.
    ],
)
def test_a_deep_grey_picture_is_the_picture(format, dtype, black, white):
    values = (black + RAMP / 255 * (white - black)).astype(dtype)
    assert distance(read_image(saved(Image.fromarray(values), format)), RAMP[..., None]) <= 1


def tiff(bits, data):
    """An unsigned grey TIFF of 256x4, in a depth that Pillow cannot write."""
    tags = {256: 256, 257: 4, 258: bits, 259: 1, 262: 1, 273: 8, 278: 4, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + b"\x08\0" + entries + bytes(4)


def test_unsigned_32_bit_and_packed_12_bit_tiffs():
    deep = tiff(32, (RAMP * 0x01010101).astype("<u4").tobytes())
    assert distance(read_image(deep), RAMP[..., None]) <= 1
    dark = tiff(12, bytes.fromhex("".join(f"{value * 2:03x}" for value in RAMP.flat)))
    assert distance(read_image(dark), RAMP[..., None] / 8) <= 1


@pytest.mark.parametrize("name", ["gray16be.png", "gray16be.pgm", "gray16le.tif", "rgb48be.png"])
def test_a_dim_16_bit_picture_is_as_ffmpeg_shows_it(name, tmp_path):
    Image.fromarray((RAMP // 3).astype(np.uint8)).save(tmp_path / "dim.png")
    ffmpeg(f"-i dim.png -pix_fmt {name.partition('.')[0]} {name}", tmp_path)
    assert distance(read_image(tmp_path / name), shown(tmp_path / name)[0]) <= 1


def test_missing_values_do_not_spoil_a_float_picture():
    values = (RAMP / 255).astype("f4")
    values[0, :3] = np.nan, np.inf, 1.2
    picture = np.asarray(read_image(Image.fromarray(values)))
    assert picture[0, :3, 0].tolist() == [0, 255, 255]
    assert distance(picture[1:], RAMP[1:, :, None]) == 0


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_as_ffmpeg_shows_it(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    blocks = Image.fromarray(np.array([[0, 50, 100], [150, 200, 250]], np.uint8)).resize(
        (24, 16), 0
    )
    blocks.save(path := tmp_path / "photo.jpg", exif=exif)
    assert distance(read_image(decode_image(path)), shown(path)[0]) <= 2


@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "L"), ("TIFF", "L"), ("TIFF", "F"), ("PNG", "I;16")]
)
def test_a_turned_picture_of_any_depth_is_turned_once(format, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(Image.fromarray(RAMP.astype("u1")).convert(mode), format, exif=exif)
    assert distance(read_image(decode_image(data)), np.rot90(RAMP, -1)[..., None]) == 0


@pytest.mark.parametrize(
    ("layer", "stroke"),
    [
        ((0, 0, 0, 0), (255, 255, 255, 255)),
        ((255, 255, 255, 0), (255, 255, 255, 255)),
        ((0, 0, 0, 255), (255, 255, 255, 255)),
        ((0, 0, 0, 255), (0, 0, 0, 0)),
    ],
)
def test_a_mask_means_only_its_strokes(layer, stroke):
    mask = Image.new("RGBA", (3, 1), layer)
    mask.putpixel((1, 0), stroke)
    assert np.asarray(read_mask(saved(mask, "PNG"))).tolist() == [[0, 255, 0]]


def test_fitting_crops_about_the_centre_and_keeps_a_square_square():
    picture = Image.new("L", (100, 300))
    picture.paste(255, (30, 130, 70, 170))
    assert fit_image(picture, 200, 100).point(lambda v: v > 127).getbbox() == (60, 10, 140, 90)


def test_a_jpeg_does_not_show_what_was_transparent():
    hidden = Image.new("RGBA", (8, 8), (200, 0, 0, 0))
    assert distance(read_image(encode_image(hidden, "jpeg")), 255) == 0


def test_bytes_that_are_no_whole_picture_are_refused():
    whole = saved(Image.fromarray(RAMP.astype("u1")), "BMP")
    for data in (b"", whole[:-300], saved(Image.new("L", (2, 2)), "EPS")):
        with pytest.raises(InputError, match="Could not read the picture"):
            read_image(data)
