"""Timestamps, damage and odd endings in sound files, judged by FFmpeg's command line."""

import struct
import tracemalloc
import wave
from functools import cache

import numpy as np
import pytest

from omni_core.api import Audio, InputError
from omni_core.media.audio import read_audio, read_stereo
from omni_core.media.audio_writer import write_audio
from omni_core.media.damage import Damage
from support.ffmpeg import ffmpeg, played

RATE = 16000
PICTURE = "-f lavfi -i testsrc=s=32x32:r=5:d=8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds eight seconds of a rising tone, in which no moment sounds like another."""
    folder = tmp_path_factory.mktemp("sounds")
    ffmpeg(f"-f lavfi -i aevalsrc=0.4*sin(2*PI*(200+90*t)*t):s={RATE}:d=8 chirp.wav", folder)
    return folder


@pytest.fixture(scope="module")
def chirp(folder):
    return played(folder / "chirp.wav")


@cache
def made(folder, name, options=""):
    ffmpeg(f"-i chirp.wav {options} {name}", folder)
    return folder / name


def read(source, damage=None):
    return np.concatenate(list(read_audio(source, RATE, damage)))


def lag(samples, expected, second):
    """By how many seconds `samples` is late, at one second of `expected`."""
    start, reach = int(second * RATE), RATE // 4
    around = samples[start - reach : start + 2 * reach]
    return (np.correlate(around, expected[start : start + reach]).argmax() - reach) / RATE


def zeroed(data, start=0.4, end=0.65):
    first, last = int(len(data) * start), int(len(data) * end)
    return data[:first] + bytes(last - first) + data[last:]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp3", ""),
        ("low.mp3", "-ar 8000"),
        ("a.m4a", ""),
        ("a.aac", ""),
        ("a.opus", ""),
        ("a.webm", ""),
        ("a.mkv", f"{PICTURE} -c:a aac"),
        ("a.ts", f"{PICTURE} -c:v h264 -c:a aac"),
        ("sound.ts", "-c:a aac"),
        ("a.flv", "-c:a aac"),
    ],
)
def test_ordinary_files_are_neither_shifted_nor_called_damaged(name, options, folder):
    samples, expected = read(path := made(folder, name, options), damage := Damage()), played(path)
    assert abs(lag(samples, expected, 1)) < 0.005
    assert abs(len(samples) - len(expected)) < 0.01 * RATE
    assert damage.notice() is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gap.mkv", "-c:a flac -frame_size 320"),
        ("gap.webm", ""),  # As a call's recorder writes Opus with DTX: no packets in a pause.
        ("gap.opus", "-page_duration 20000"),
        ("gap.mp4", f"{PICTURE}"),
    ],
)
def test_a_gap_in_the_timestamps_is_silence(name, options, folder, chirp):
    drop = "-af \"aselect='not(between(t,1.9,5))'\""
    path = made(folder, name, f"{options} {drop}")
    samples = read(path, damage := Damage())
    assert not samples[int(2.2 * RATE) : int(4.8 * RATE)].any()
    assert abs(lag(samples, played(path), 6)) < 0.01
    assert abs(lag(samples, chirp, 6)) < 0.01
    assert damage.notice() is None


def test_a_huge_gap_takes_no_memory_and_counts_towards_the_limit(folder):
    def with_gap(seconds):
        late = f"-af \"asetpts='PTS+gt(T,0.5)*{seconds}/TB'\""
        return ffmpeg(f"-i chirp.wav -c:a flac {late} -f matroska -", folder)

    data = with_gap(1800)
    tracemalloc.start()
    try:
        assert sum(map(len, read_audio(data, RATE))) / RATE == pytest.approx(1808, abs=0.01)
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()
    assert read_stereo(data, RATE, 3).shape == (1, 3 * RATE)
    with pytest.raises(InputError, match="over 12 hours long, with any gaps"):
        next(read_audio(with_gap(13 * 3600), RATE))


@pytest.mark.parametrize("offset", [0, 5000])
def test_joined_broadcasts_play_one_after_the_other(offset, folder):
    first = made(folder, "1.ts", "-c:a aac").read_bytes()
    second = made(folder, f"2-{offset}.ts", f"-c:a aac -output_ts_offset {offset}").read_bytes()
    assert len(read(first + second)) == pytest.approx(2 * len(read(first)), abs=0.1 * RATE)


def test_another_programme_in_a_broadcast_does_not_move_the_sound(folder):
    other = "-itsoffset 900 -f lavfi -i testsrc=s=32x32:r=5:d=8 -map 0 -map 1 -fps_mode passthrough"
    path = made(folder, "two.ts", f"{other} -c:a mp2 -program st=0 -program st=1")
    assert len(read(path)) / RATE == pytest.approx(8, abs=0.1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("b.mkv", "-c:a aac -cluster_time_limit 200"),
        ("pcm.mkv", "-c:a pcm_s16le -cluster_time_limit 200"),
        ("b.webm", "-cluster_time_limit 200"),
        ("b.m4a", ""),
        ("b.opus", "-page_duration 200000"),
        ("b.flac", ""),
        ("b.ts", "-c:a mp2"),
        ("b.flv", "-c:a aac"),
        ("b.aac", "-b:a 96k"),
        ("b.mp3", "-b:a 96k -write_xing 0"),
    ],
)
def test_zeroed_bytes_are_refused_or_else_leave_the_rest_in_place(name, options, folder):
    whole = made(folder, name, options).read_bytes()
    with pytest.raises(InputError, match=r"lost what was from [23]\.\d s to [45]\.\d s"):
        read(zeroed(whole))
    samples = read(zeroed(whole), damage := Damage(is_allowed=True))
    [(start, end)] = damage.spans
    assert end - start == pytest.approx(2, abs=0.6)
    is_estimated = name in ("b.aac", "b.mp3", "b.ts")  # Not every frame of theirs has a timestamp.
    assert abs(lag(samples, read(whole), 7)) < (0.2 if is_estimated else 0.01)


def test_a_loss_of_under_half_a_second_is_read_and_reported(folder):
    whole = made(folder, "c.m4a").read_bytes()
    assert len(read(zeroed(whole, 0.4, 0.425), damage := Damage())) == len(read(whole))
    assert "from 3." in damage.notice().message


def test_a_file_that_was_cut_short_can_be_read_on_request(folder):
    whole = (folder / "chirp.wav").read_bytes()
    with pytest.raises(InputError, match=r"from 4\.0 s to 8\.0 s"):
        read(whole[: len(whole) // 2])
    assert len(read(whole[: len(whole) // 2], Damage(is_allowed=True))) > 3.9 * RATE
    unfinished = made(folder, "d.ts", "-c:a mp2").read_bytes() + bytes(200_000)
    with pytest.raises(InputError, match="to its end"):
        read(unfinished)


LYRICS = b"LYRICSBEGININD00002" + b"10LYR00011hello there" + b"000041LYRICS200"


@pytest.mark.parametrize(("name", "options"), [("e.mp3", ""), ("f.mp3", "-write_xing 0 -b:a 8k")])
@pytest.mark.parametrize(
    "ending", [bytes(2048), LYRICS + b"TAG" + bytes(125)], ids=["zeros", "tag"]
)
def test_what_follows_the_last_frame_of_an_mp3_is_ignored(name, options, ending, folder):
    whole = made(folder, name, options).read_bytes()
    samples, expected = read(whole + ending, damage := Damage()), read(whole)
    np.testing.assert_array_equal(samples[: len(expected)], expected)
    assert len(samples) - len(expected) < 0.05 * RATE  # FFmpeg may keep the encoder's padding.
    assert damage.notice() is None


@pytest.mark.parametrize("bits", [16, 24, 32])
def test_a_big_endian_wav(bits, folder, chirp):
    data, width = ffmpeg(f"-i chirp.wav -f s{bits}be -", folder), bits // 8
    form = struct.pack(">4sIHHIIHH", b"fmt ", 16, 1, 1, RATE, RATE * width, width, bits)
    body = b"WAVE" + form + b"data" + struct.pack(">I", len(data)) + data
    samples = read(b"RIFX" + struct.pack(">I", len(body)) + body)
    np.testing.assert_array_equal(samples, chirp)


def test_a_wav_that_ffmpeg_wrote_to_a_pipe(folder, chirp):
    samples = read(ffmpeg("-i chirp.wav -f wav -", folder), damage := Damage())
    np.testing.assert_array_equal(samples, chirp)
    assert damage.notice() is None


@pytest.mark.parametrize(("channels", "rate"), [(1, 22050), (2, 96000), (11, 22050)])
def test_ffmpeg_and_python_both_read_a_written_wav(channels, rate, folder):
    waveform = np.random.default_rng(0).uniform(-1, 1, (channels, 30000)).astype(np.float32)
    write_audio(Audio(sample=0, waveform=waveform, sample_rate=rate), folder / "out.wav")
    samples = np.frombuffer(ffmpeg("-i out.wav -f f32le -", folder), np.float32)
    np.testing.assert_allclose(samples.reshape(-1, channels).T, waveform, atol=1e-4)
    with wave.open(str(folder / "out.wav")) as file:
        assert file.getparams()[:4] == (channels, 2, rate, 30000)
