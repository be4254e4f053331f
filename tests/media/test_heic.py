"""HEIC photos.

The files in heic/ are `CARD` as libheif wrote it, through pillow-heif 1.9 at a quality of 70.
Their names say with what: tiles of 64 pixels, a Display P3 profile, or an EXIF orientation.
"""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from omni_core.api import InputError
from omni_core.media.images import decode_image, image_size, is_image, read_image

FOLDER = Path(__file__).with_name("heic")
TILED = (FOLDER / "tiled-p3-orientation-6.heic").read_bytes()
COLORS = [[(200, 60, 50), (90, 180, 70), (60, 70, 190)], [(230, 220, 90), (30,) * 3, (240,) * 3]]
CARD = Image.fromarray(np.array(COLORS, np.uint8)).resize((150, 100), Image.Resampling.NEAREST)
P3_GREEN_IN_SRGB = (41, 183, 48)


def patches(image, side=50):
    return np.asarray(image)[side // 2 :: side, side // 2 :: side].astype(int)


@pytest.mark.parametrize("orientation", [4, 5])
def test_it_is_turned_and_mirrored_once(orientation):
    card = CARD.copy()
    card.getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(card)
    path = FOLDER / f"orientation-{orientation}.heic"
    assert is_image(path)
    assert image_size(path) == expected.size
    assert np.abs(patches(read_image(path)) - patches(expected)).max() <= 3


def test_a_phones_tiles_rotation_and_profile():
    photo = read_image(TILED)
    assert photo.size == image_size(TILED) == (100, 150)
    upright = np.asarray(photo.rotate(90, expand=True)).astype(int)
    assert np.abs(upright[5:45, 55:95] - P3_GREEN_IN_SRGB).max() <= 8  # It spans two tiles.
    assert np.abs(upright[55:, 55:95] - 30).max() <= 4  # It spans four.
    assert np.abs(upright[55:, 105:] - 240).max() <= 4


def test_primaries_that_are_stated_without_a_profile():
    colors = patches(read_image(FOLDER / "p3-primaries.heic"))
    assert np.abs(colors[0, 1] - P3_GREEN_IN_SRGB).max() <= 6
    assert np.abs(colors[1, 1:] - COLORS[1][1:]).max() <= 3


def test_an_odd_size_with_transparency_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, (FOLDER / "odd-transparent.heic").read_bytes())
    os.close(writer)
    picture = decode_image(f"/dev/fd/{reader}")
    os.close(reader)
    assert picture.size == (75, 51)
    assert np.abs(patches(picture, 25)[..., 3] - [[255, 255, 255], [255, 0, 128]]).max() <= 2


def test_lost_pixels_are_refused_and_no_changed_byte_gives_another_kind_of_error():
    for length in range(0, TILED.rindex(b"Exif\0\0") - 4, 29):  # Its EXIF data is last.
        with pytest.raises(InputError, match="Could not read the picture"):
            read_image(TILED[:length])
    refused = 0
    for place in range(0, len(TILED), 5):
        try:
            read_image(TILED[:place] + bytes([TILED[place] ^ 0xFF]) + TILED[place + 1 :])
        except InputError:
            refused += 1
    assert refused


def test_tiles_that_claim_far_more_than_is_shown_are_not_decoded():
    def stated(side):
        return b"ispe" + struct.pack(">III", 0, side, side)

    with pytest.raises(InputError, match="far more pixels than it shows"):
        read_image(TILED.replace(stated(64), stated(30_000)))
