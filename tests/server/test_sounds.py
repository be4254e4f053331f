"""Encoding and measuring sound, with no server."""

import asyncio
import io
import tracemalloc
import wave
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr

from omni_core.api import Audio
from omni_core.config.server import ServerSettings
from omni_core.media.audio import measure_audio
from omni_core.media.audio_writer import FORMATS, AudioEncoder, encode_audio
from omni_core.server.errors import ApiError
from omni_core.server.service import Service
from omni_core.server.sounds import sound_seconds
from support import speech

FILES = [name for name in FORMATS if name != "pcm"]


def tone(seconds, rate=22050, channels=1, level=0.5):
    samples = level * np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * 440 / rate)
    waveform = np.tile(samples.astype(np.float32), (channels, 1))
    return Audio(sample=0, waveform=waveform, sample_rate=rate)


def streamed(format, *pieces):
    encoder = AudioEncoder(format)
    return b"".join(map(encoder.feed, pieces)) + encoder.finish()


def measured(data, most):
    service = SimpleNamespace(settings=ServerSettings(max_audio_seconds=most))
    service.check_limit = partial(Service.check_limit, service)
    return asyncio.run(sound_seconds(service, data, "file"))


def test_pieces_are_resampled_as_one_sound():
    whole = tone(1, channels=2).waveform
    pieces = np.split(whole, [1, 1, 700, 9001], axis=1)
    data = streamed("pcm", *(Audio(sample=0, waveform=p, sample_rate=22050) for p in pieces))
    expected = soxr.resample(whole[0], 22050, 24000)
    np.testing.assert_allclose(np.frombuffer(data, "<i2") / 32767, expected, atol=1e-4)


def test_a_loud_sound_is_clipped_and_a_whole_wav_states_its_length():
    sound = tone(1, 8000, 2, level=3)
    with wave.open(io.BytesIO(encode_audio(sound, "wav"))) as file:
        assert file.getparams()[:4] == (2, 2, 8000, 8000)
        samples = np.frombuffer(file.readframes(8000), "<i2")[::2] / 32767
    np.testing.assert_allclose(samples, sound.waveform[0].clip(-1, 1), atol=1e-4)


@pytest.mark.parametrize("format", FILES)
def test_odd_rates_and_channels_keep_their_length(format):
    changing = streamed(format, tone(1, 7001, 6), tone(1, 96000, 2), tone(1, 48000))
    assert measured(changing, 9) == pytest.approx(3, abs=0.07)
    stated, *_, found = measure_audio(encode_audio(tone(2, 44100, 2), format))
    assert (stated, found) == pytest.approx((0, 2.04) if format == "aac" else (2, 2), abs=0.01)


@pytest.mark.parametrize("format", [name for name in FILES if name != "wav"])
def test_no_sound_is_still_a_file_that_opens(format):
    assert 0 < measured(streamed(format), 9) < 0.25


def test_a_flac_is_held_back_until_it_can_state_its_length():
    encoder = AudioEncoder("flac")
    assert encoder.feed(tone(2)) == b""
    assert soundfile.info(io.BytesIO(encoder.finish())).duration == 2


def test_a_stated_length_is_refused_before_decoding():
    data = encode_audio(tone(30, 8000), "flac")
    assert measured(data, 30) == pytest.approx(30)
    with pytest.raises(ApiError, match=r"comes to 30\.0, over .* --max-audio-seconds of 5"):
        measured(data[: len(data) // 20], 5)


@pytest.mark.parametrize("kind", ["no length", "a false length", "a browser's"])
def test_decoding_stops_at_the_limit(kind):
    if kind == "a browser's":
        data = speech.encoded(tone(30, 8000, level=0), "webm", "libopus", live="1")
    else:
        data = bytearray(streamed("flac", *[tone(60, 48000, level=0)] * 3))
        data[22:26] = (48000 * (kind == "a false length")).to_bytes(4, "big")
    assert next(measure_audio(data)) == (kind == "a false length")
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match=r"comes to 20\.[01]") as caught:
            measured(data, 20)
        assert tracemalloc.get_traced_memory()[1] < 2**20  # The samples would take 4 MB.
    finally:
        tracemalloc.stop()
    assert (caught.value.code, caught.value.param) == ("limit_exceeded", "file")


def test_a_length_that_is_only_estimated_is_not_held_against_a_file():
    data = streamed("aac", tone(10, level=0), tone(10))  # FFmpeg goes by the first packets' size.
    assert measured(data, 21) == pytest.approx(20, abs=0.1)
