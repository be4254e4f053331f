import io
import os
import threading
import tracemalloc
import wave

import av
import numpy as np
import pytest

from omni_core.api import Audio, InputError
from omni_core.media import audio
from omni_core.media.audio import check_audio, read_audio
from support.speech import encoded


def tone(rate, seconds=3):
    return (0.4 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)).astype(np.float32)


TONE = Audio(sample=0, waveform=tone(22050)[None], sample_rate=22050)
WAV = encoded(TONE)


def read(source):
    check_audio(source)
    blocks = list(read_audio(source, 16000))
    assert all(block.dtype == np.float32 and block.ndim == 1 for block in blocks)
    return np.concatenate(blocks)


def assert_is_tone(samples, seconds=3, level=0.4):
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.15)
    spectrum = np.abs(np.fft.rfft(samples[16000:32000])) / 8000
    assert spectrum.argmax() == 440
    assert spectrum.max() == pytest.approx(level, rel=0.2)
    assert spectrum[0] < 0.02


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_s16le", 16000, "stereo"),
        ("wav", "pcm_s24le", 96000, "5.1"),
        ("wav", "pcm_s32le", 11025, "3.0"),
        ("wav", "pcm_f32le", 44100, "quad"),
        ("wav", "pcm_f64le", 32000, "5.0"),
        ("aiff", "pcm_s16be", 22050, "stereo"),
        ("caf", "alac", 44100, "stereo"),
        ("mp3", "mp3", 44100, "stereo"),
        ("flac", "flac", 96000, "5.1"),
        ("ogg", "libopus", 48000, "stereo"),
        ("ipod", "aac", 44100, "stereo"),
        ("ipod", "alac", 48000, "7.1(wide)"),
        ("adts", "aac", 24000, "mono"),
        ("webm", "libopus", 48000, "mono"),
        ("mpegts", "mp2", 48000, "stereo"),
    ],
)
def test_formats(container, codec, rate, layout):
    assert_is_tone(read(encoded(TONE, container, codec, rate, layout)))


@pytest.mark.parametrize("container", ["ogg", "webm", "mp4"])
def test_a_recording_that_starts_hours_into_a_broadcast(container):
    data = encoded(TONE, container, "libopus", 48000, start=50_000)
    assert_is_tone(read(data))
    assert max(audio.measure_audio(data)) == pytest.approx(3, abs=0.1)


def test_every_kind_of_source_gives_the_same_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "concat:take 1.mp3"  # Neither a protocol nor an MP3.
    (tmp_path / name).write_bytes(WAV)
    written = io.BytesIO()
    written.write(WAV)
    integers = np.frombuffer(WAV[-2 * 66150 :], np.int16)
    pair = np.stack([integers, integers])
    floats = Audio(sample=0, waveform=pair / np.float32(32768), sample_rate=22050)
    arrays = [(integers, 22050), (pair, 22050.0), (pair.T, np.int64(22050)), floats]
    with (tmp_path / name).open("rb") as file:
        for source in (name, tmp_path / name, bytearray(WAV), file, written, *arrays):
            np.testing.assert_array_equal(read(source), read(WAV))
        assert not file.closed


def test_two_readers_of_one_file_do_not_disturb_each_other():
    file = io.BytesIO(WAV)
    for one, other in zip(read_audio(file, 16000), read_audio(file, 16000), strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFFFFF])
def test_a_wav_of_unknown_length_from_a_pipe_and_from_a_file(size):
    data = bytearray(encoded(TONE, rate=8000))
    for place in (4, data.index(b"data") + 4):
        data[place : place + 4] = size.to_bytes(4, "little")
    reader, writer = os.pipe()
    thread = threading.Thread(target=lambda: (os.write(writer, data), os.close(writer)))
    thread.start()
    with os.fdopen(reader, "rb") as pipe:
        assert_is_tone(read(pipe))
    thread.join()
    assert_is_tone(read(data))


def video(container, with_sound):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        pictures = output.add_stream("h264", 2, width=16, height=16)
        if with_sound:
            sound = output.add_stream("aac", 22050, layout="mono")
            frame = av.AudioFrame.from_ndarray(TONE.waveform, format="fltp", layout="mono")
            frame.sample_rate, frame.pts = 22050, 0
            output.mux([*sound.encode(frame), *sound.encode(None)])
        for _ in range(12):  # It outlasts its sound.
            output.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), "u1"))))
        output.mux(pictures.encode(None))
    return file.getvalue()


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_video(container):
    assert_is_tone(read(video(container, with_sound=True)))
    with pytest.raises(InputError, match="no sound track"):
        check_audio(video(container, with_sound=False))


@pytest.mark.parametrize("form", [("adts", "aac"), ("mp3", "mp3")])
def test_joined_files_that_differ_in_rate_and_channels(form):
    samples = read(encoded(TONE, *form, 48000, "stereo") + encoded(TONE, *form, 32000))
    assert_is_tone(samples[:48000])
    assert_is_tone(samples[48000:])


def test_channels_neither_cancel_nor_go_unheard():
    sound = tone(16000)
    np.testing.assert_allclose(read((np.stack([sound, -sound]), 16000)), sound)
    assert_is_tone(read((np.stack([0 * sound, sound]), 16000)), level=0.2)


def test_a_long_recording_takes_bounded_memory(tmp_path):
    with wave.open(str(tmp_path / "long.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(2 * 8000 * 600))
    read(WAV)  # Imports are not counted.
    tracemalloc.start()
    try:
        assert sum(map(len, read_audio(tmp_path / "long.wav", 16000))) == 600 * 16000
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("aiff", "pcm_s16be", {}),
        ("mp3", "mp3", {}),
        ("flac", "flac", {}),
        ("ipod", "aac", {}),
        ("ipod", "aac", {"movflags": "frag_keyframe+empty_moov"}),
        ("webm", "libopus", {}),
    ],
)
def test_truncated_files_are_refused(container, codec, options):
    data = encoded(TONE, container, codec, 48000, **options)
    assert_is_tone(read(data))
    with pytest.raises(InputError, match=r"truncated|damaged"):
        read(data[: len(data) // 2])


@pytest.mark.parametrize(("container", "codec"), [("flac",) * 2, ("ogg", "libopus"), ("mp3",) * 2])
def test_a_damaged_middle_is_refused(container, codec):
    long = Audio(sample=0, waveform=tone(48000, 8)[None], sample_rate=48000)
    data = bytearray(encoded(long, container, codec))
    third = len(data) // 3
    data[third : 2 * third] = np.random.default_rng(0).bytes(third)
    with pytest.raises(InputError, match="damaged"):
        read(data)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(WAV)
    (tmp_path / "list.m3u8").write_text(text)
    with pytest.raises(InputError, match="not a sound file"):
        read("list.m3u8")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "empty"),
        (b"plain text " * 100, "not a sound file"),
        ("missing.wav", "Could not open"),
        ("x" * 5000, "Could not open"),
        (".", "Could not open"),
        (io.StringIO("text"), "binary file"),
        (7, "not a int"),
        (tone(8000), r"Give \(samples, rate\)"),
        ((8000, tone(8000)), r"as \(samples, rate\)"),
        ((tone(8000), float("nan")), "whole number"),
        ((tone(8000), 16), "16 Hz"),
        ((tone(8000), 10**6), "384000"),
        ((np.zeros(0), 8000), "at least one"),
        ((np.zeros((2, 2, 99)), 8000), "shape"),
        ((np.zeros((40, 99)), 8000), "40 channels"),
        (([1, 2, 3], 8000), "int64"),
        ((np.broadcast_to(np.float32(0), 13 * 3600 * 8000), 8000), "12 hours"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_the_check_refuses(source, message):
    with pytest.raises(InputError, match=message):
        check_audio(source)


def test_bad_samples_are_refused():
    for value, message in ((np.nan, "NaN"), (-np.inf, "infinity"), (32767, "from -1 to 1")):
        with pytest.raises(InputError, match=message):
            read((np.append(tone(8000), value), 8000))
    data = encoded(TONE, codec="pcm_f32le")
    with pytest.raises(InputError, match="NaN"):
        read(data[:-4] + np.float32("nan").tobytes())
    with wave.open(empty := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
    with pytest.raises(InputError, match=r"no samples|empty"):
        read(empty)


def test_the_length_is_limited_with_or_without_a_header(monkeypatch):
    monkeypatch.setattr("omni_core.media.samples.MAX_HOURS", 2 / 3600)
    with pytest.raises(InputError, match="hours"):
        check_audio(WAV)
    live = encoded(TONE, "webm", "libopus", 48000, live="1")
    check_audio(live)
    with pytest.raises(InputError, match="hours"):
        read(live)
