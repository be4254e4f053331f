"""Writes sound."""

import wave
from pathlib import Path

from omni_core.api import Audio


def write_audio(audio: Audio, path: Path) -> None:
    samples = (audio.waveform.clip(-1, 1) * 32767).round().astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setnchannels(len(samples))
        file.setsampwidth(2)
        file.setframerate(audio.sample_rate)
        file.writeframes(samples.T.tobytes())
