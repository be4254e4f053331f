"""Turn detection on Piper's speech, and the sound formats."""

import sys
from importlib import metadata

import av
import numpy as np
import pytest

from omni_core.media.silero import Silero
from omni_core.server.realtime.events import TurnDetection
from omni_core.server.realtime.formats import FORMATS, WireEncoder
from omni_core.server.realtime.input_buffer import InputBuffer, SpeechStarted
from omni_core.stages.speech.onnx_runtime import require_piper
from support.live import RATE, pcm, speech
from support.live_stages import tone

FIRST, SECOND = "What is the capital of France?", "Stop."
PCM = FORMATS["audio/pcm"]


def marks(data, form=PCM, sizes=None, max_turn_bytes=2**23, **fields):
    listener, found, start = InputBuffer(form, max_turn_bytes), [], 0
    while start < len(data):
        size = next(sizes) if sizes else len(data)
        found += listener.feed(data[start : start + size], TurnDetection(**fields))[1]
        start += size
    return found


def scene(rate=RATE):
    """Two turns, and the milliseconds at which each starts and ends."""
    gap = np.zeros(3 * rate // 2, np.float32)
    parts = [gap, speech(FIRST, rate), gap, speech(SECOND, rate), gap]
    return np.concatenate(parts), np.cumsum([len(part) for part in parts[:4]]) * 1000 / rate


def noise(kind, count):
    seconds = np.arange(count) / RATE
    if kind == "hum":
        return sum(np.sin(2 * np.pi * 50 * k * seconds) / k for k in range(1, 6))
    if kind == "clicks":
        return (np.arange(count) % 7001 < 40) * np.random.default_rng(0).normal(0, 10, count)
    return np.random.default_rng(0).normal(0, 1, count)


@pytest.mark.parametrize(
    ("gain", "kind", "level"),
    [
        *[(1, "hiss", 0), (0.02, "hiss", 0.0002), (8, "hiss", 0.01)],
        *[(1, "hiss", 0.03), (1, "hum", 0.05), (1, "clicks", 0.03)],
    ],
)
def test_turns_are_found_in_quiet_loud_and_noisy_speech(gain, kind, level):
    samples, edges = scene()
    found = marks(pcm(gain * samples + level * noise(kind, len(samples))))
    assert [isinstance(mark, SpeechStarted) for mark in found] == [True, False] * 2
    assert [mark.ms for mark in found] == pytest.approx(edges + [-300, 500] * 2, abs=280)
    assert found[1].audio.waveform.size == (found[1].ms - found[0].ms) * RATE // 1000


@pytest.mark.parametrize("kind", ["hiss", "hum", "clicks"])
@pytest.mark.parametrize("level", [0.003, 0.2])
def test_noise_is_no_turn(kind, level):
    assert not marks(bytes(RATE) + pcm(level * noise(kind, 6 * RATE)))


def test_how_the_sound_is_cut_makes_no_difference():
    data = pcm(scene()[0])

    def found(sizes):
        return [
            (mark.ms, isinstance(mark, SpeechStarted) or mark.audio.waveform.tobytes())
            for mark in marks(data, sizes=sizes)
        ]

    assert len(whole := found(None)) == 4
    for most in (40, 5000, 100_000):
        assert found(iter(np.random.default_rng(most).integers(1, most, len(data)))) == whole


def test_the_fields_move_the_edges():
    data = pcm(scene()[0])
    usual, unpadded = marks(data), marks(data, prefix_padding_ms=0, silence_duration_ms=980)
    assert [b.ms - a.ms for a, b in zip(usual, unpadded, strict=True)] == [300, 480] * 2
    assert len(marks(data + bytes(4 * RATE), silence_duration_ms=2500)) == 2
    assert marks(bytes(RATE), threshold=0)


def test_neither_silence_nor_endless_speech_fills_the_buffer():
    listener = InputBuffer(PCM, max_turn_bytes=RATE)
    listener.feed(bytes(4 * RATE), TurnDetection())
    assert len(listener.data) < RATE
    stops = marks(pcm(speech(FIRST)), max_turn_bytes=RATE)[1::2]
    assert len(stops) > 1
    assert all(stop.audio.waveform.size * 2 < RATE + 1536 for stop in stops)


def test_the_detector_matches_its_makers_own_export_without_importing_their_package():
    require_piper()  # It turns off the telemetry that importing onnxruntime would start.
    import onnxruntime

    path = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    theirs, ours = onnxruntime.InferenceSession(str(path)), Silero()
    sound = np.pad(speech(FIRST, 16000), (64, 8000))
    inputs = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    for start in range(0, len(sound) - 576, 512):
        window = sound[None, start : start + 576]
        chance, inputs["state"] = theirs.run(None, inputs | {"input": window})
        assert ours.speech_probability(window[0, 64:]) == pytest.approx(chance.item(), abs=1e-3)
    assert "silero_vad" not in sys.modules


@pytest.mark.parametrize(("name", "codec"), [("pcmu", "pcm_mulaw"), ("pcma", "pcm_alaw")])
def test_g711_matches_ffmpeg_and_its_turns_are_found(name, codec):
    form, decoder = FORMATS[f"audio/{name}"], av.CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    [frame] = decoder.decode(av.Packet(bytes(range(256))))
    levels = frame.to_ndarray()[0] / 32768
    assert (form.decode(bytes(range(256))) == levels).all()
    assert (form.decode(form.encode(levels * 1.001)) == levels).all()
    samples, edges = scene(8000)
    found = [mark.ms for mark in marks(form.encode(samples), form)]
    assert found == pytest.approx(edges + [-300, 500] * 2, abs=280)


def test_pieces_of_any_rate_join_into_one_stream():
    encoder = WireEncoder(PCM)
    data = b"".join(encoder.feed(tone(0.5, rate)) for rate in (16000, 16000, 24000, 44100))
    samples = PCM.decode(data + encoder.finish())
    assert len(samples) == 2 * RATE
    assert np.abs(samples[100:11000] - tone(0.5, RATE).waveform[0, 100:11000]).max() < 0.001
