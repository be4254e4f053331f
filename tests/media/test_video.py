"""Reading and writing video, judged by FFmpeg's command line."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

from omni_core.api import InputError, Video
from omni_core.families.minimax_h3 import references
from omni_core.media.video import read_video, write_video
from support.ffmpeg import ffmpeg, played, shown

COLOURS = np.array([[(90, 180, 70), (200, 60, 40)], [(40, 60, 200), (30, 30, 30)]], np.uint8)
CARD = Image.fromarray(COLOURS).resize((64, 32), Image.Resampling.NEAREST)
COUNTER = "-f lavfi -i \"color=s=32x32:r={}:d=2,geq=lum='20+N*3':cb=128:cr=128\""


@pytest.fixture
def folder(tmp_path):
    CARD.save(tmp_path / "card.png")
    return tmp_path


def patches(frame):
    """The middle of each quarter of a frame."""
    height, width, _ = frame.shape
    return frame[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


def reference(path, frames=96):
    return references.decode(path, frames, 16000)


@pytest.mark.parametrize(
    "matrix", [(0, 1, -1, 0), (0, -1, 1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1), (0, 1, 1, 0)]
)
def test_a_turned_or_mirrored_reference_is_as_ffmpeg_shows_it(matrix, folder):
    ffmpeg("-loop 1 -i card.png -t 0.2 -pix_fmt yuv420p clip.mp4", folder)
    data = bytearray((path := folder / "clip.mp4").read_bytes())
    a, b, c, d = (value * 65536 for value in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    frame, expected = reference(path).frames[0], shown(path)[0]
    assert frame.shape == expected.shape
    assert np.abs(patches(frame) - patches(expected)).max() <= 2
    assert np.abs(patches(frame) - COLOURS).max() > 100


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        ("a.mp4", 30, "-vf \"select='lt(n,15)+not(mod(n,10))+gt(n,55)'\" -fps_mode vfr"),
        ("a.mkv", 30, "-vf \"select='gt(n,40)+not(mod(n,12))'\" -fps_mode vfr"),
        ("a.mp4", 10, ""),
        ("a.ts", 25, "-c:v h264"),
        ("a.avi", 25, "-q:v 1"),
    ],
)
def test_a_reference_is_timed_by_its_timestamps(name, rate, options, folder):
    ffmpeg(f"{COUNTER.format(rate)} {options} -qp 0 {name}", folder)
    expected = shown(folder / name, "fps=24")[:, 0, 0, 0].astype(int)
    levels = reference(folder / name).frames[:, 0, 0, 0]
    assert len(levels) == 48
    assert len(expected) >= 46  # Older versions of FFmpeg cut the last frame short.
    assert np.abs(levels[: len(expected)] - expected).max() <= 1
    assert len(reference(folder / name, 22).frames) == 22


@pytest.mark.parametrize("name", ["late.mkv", "late.mp4"])
def test_a_reference_whose_sound_starts_late(name, folder):
    ffmpeg(f"{COUNTER.format(24)} -itsoffset 1 -f lavfi -i sine=d=1 -c:a aac {name}", folder)
    sound = reference(folder / name).audio[0].numpy()
    onset, expected = (np.argmax(abs(x) > 0.05) / 16000 for x in (sound, played(folder / name)))
    assert onset == pytest.approx(expected, abs=0.005)
    assert onset == pytest.approx(1, abs=0.03)


def test_a_picture_that_starts_late_stays_in_step_with_its_sound(folder):
    ffmpeg(f"-f lavfi -i sine=d=3 -itsoffset 1 {COUNTER.format(24)} -qp 0 -c:a flac a.mkv", folder)
    levels = reference(folder / "a.mkv").frames[:, 0, 0, 0]
    assert (len(levels), np.argmax(levels > levels[0])) == (72, 25)


@pytest.mark.parametrize(
    "coding",
    [
        "tin=709:t=709:p=709:m=709:r=tv,format=yuv420p",
        "tin=709:t=709:p=709:m=709:r=pc,format=yuv420p10le",
        "tin=709:t=709:p=709:m=470bg:r=tv,format=yuv420p",
        "tin=709:t=2020_10:p=2020:m=2020_ncl:r=tv,format=yuv420p10le",
        "tin=iec61966-2-1:t=iec61966-2-1:p=smpte432:m=709:r=tv,format=yuv420p10le",
        "tin=iec61966-2-1:t=smpte2084:p=2020:m=2020_ncl:r=tv:npl=203,format=yuv420p10le",
        "tin=iec61966-2-1:t=arib-std-b67:p=2020:m=2020_ncl:r=tv:npl=203:agamma=0,format=yuv420p10le",
    ],
)
def test_colours_that_ffmpeg_coded_come_back(coding, folder):
    ffmpeg(f"-i card.png -vf format=gbrp,zscale=pin=709:{coding} -qp 0 a.mkv", folder)
    assert np.abs(patches(read_video(folder / "a.mkv", 25, 1)[0]) - COLOURS).max() <= 4


def test_wide_pixels_are_made_square(folder):
    ffmpeg("-i card.png -vf setsar=3/2 -pix_fmt yuv420p a.mp4", folder)
    assert read_video(folder / "a.mp4", 25, 1).shape == (1, 32, 96, 3)


def test_a_video_that_changes_size_keeps_its_first(folder):
    parts = [
        f"-f lavfi -i color=white:s={size}:d=1 -c:v h264 -f mpegts -" for size in ("64x32", "16x16")
    ]
    frames = read_video(b"".join(ffmpeg(part, folder) for part in parts), 25, 99)
    assert frames.shape == (50, 32, 64, 3)
    assert (frames[0, 16, ::24, 0].tolist(), frames[-1, 16, ::24, 0].tolist()) == (
        [255] * 3,
        [0, 255, 0],
    )


def test_a_last_frame_that_is_held_is_not_taken_for_a_loss(folder):
    CARD.save(
        folder / "a.gif", append_images=[CARD.rotate(180)], save_all=True, duration=[500, 2000]
    )
    ffmpeg("-i a.gif -c:v ffv1 a.mkv", folder)
    data = bytearray((folder / "a.mkv").read_bytes())
    struct.pack_into(">d", data, data.index(b"\x44\x89\x88") + 3, 9000)  # Its duration, in ms.
    assert len(read_video(bytes(data), 24, 999)) >= 12


def test_a_damaged_or_too_fast_video_is_refused(folder):
    data = ffmpeg(
        "-f lavfi -i testsrc=s=64x64:d=8 -c:v mjpeg -cluster_time_limit 200 -f matroska -", folder
    )
    assert len(read_video(data, 25, 999)) == 200
    quarter = len(data) // 4
    with pytest.raises(InputError, match=r"damaged.* [12]\.\d s"):
        read_video(data[:quarter] + bytes(quarter) + data[2 * quarter :], 25, 999)
    ffmpeg("-f lavfi -i testsrc=s=64x64:d=2 -c:v mjpeg a.mkv", folder)
    whole = (folder / "a.mkv").read_bytes()
    with pytest.raises(InputError, match=r"from 0\.\d s to 2\.0 s"):
        read_video(whole[: len(whole) // 2], 25, 999)
    with pytest.raises(InputError, match="over 240 frames a second"):
        read_video(ffmpeg("-f lavfi -i color=s=16x16:r=1000:d=1 -f matroska -", folder), 24, 24)


@pytest.mark.parametrize(("size", "matrix"), [((64, 32), 6), ((1280, 720), 1)])
def test_a_written_video_states_its_colours(size, matrix, folder):
    frames = [CARD.resize(size, Image.Resampling.NEAREST)]
    write_video(Video(sample=0, frames=frames, fps=24), None, path := folder / "a.mp4")
    assert np.abs(patches(shown(path)[0]) - COLOURS).max() <= 3
    with av.open(path) as container:
        frame = next(container.decode(video=0))
    tags = frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc
    assert tags == (matrix, 1, 1, 13)  # Limited range, with sRGB's primaries and curve.


def test_an_odd_side_gains_a_copy_of_its_edge_and_the_video_stays_420(folder):
    frame = CARD.resize((63, 31), Image.Resampling.NEAREST)
    write_video(Video(sample=0, frames=[frame], fps=24), None, path := folder / "a.mp4")
    with av.open(path) as container:
        assert container.streams.video[0].pix_fmt == "yuv420p"
    [pixels] = shown(path).astype(int)
    assert pixels.shape == (32, 64, 3)
    assert np.abs(pixels[::31, ::63] - COLOURS).max() <= 4


@pytest.mark.parametrize("format", ["gif", "tiff"])
def test_a_reference_may_be_any_picture_that_is_read_elsewhere(format, folder):
    CARD.save(path := folder / f"card.{format}", save_all=True, append_images=[CARD.rotate(180)])
    for source in (path, path.read_bytes()):
        references.check([source])
        assert np.array_equal(reference(source).image, CARD)


def test_a_reference_may_have_surround_sound(folder):
    speech_in_the_centre = "-f lavfi -i sine=440:d=1 -af pan=5.1|FC=c0"
    ffmpeg(f"{speech_in_the_centre} a.wav", folder)
    ffmpeg("-loop 1 -i card.png -i a.wav -t 1 -c:a ac3 -pix_fmt yuv420p a.mkv", folder)
    for name in ("a.wav", "a.mkv"):
        references.check([CARD, folder / name])
        [sound] = reference(folder / name).audio.numpy()
        assert np.abs(np.fft.rfft(sound, 16000)).argmax() == 440


@pytest.mark.parametrize("name", ["a.avi", "a.flv"])
def test_a_truncated_file_is_not_taken_for_a_shorter_one(name, tmp_path):
    ffmpeg(f"-f lavfi -i testsrc=s=64x64:r=10:d=6 -g 1 -q:v 1 {name}", tmp_path)
    with av.open(str(tmp_path / name)) as file:
        middle = [packet.pos for packet in file.demux()][30]
    data = (tmp_path / name).read_bytes()
    assert len(read_video(data, 10, 99)) == 60
    with pytest.raises(InputError, match=r"lost what was from 3\.\d s to 6\.0 s"):
        read_video(data[:middle], 10, 99)
