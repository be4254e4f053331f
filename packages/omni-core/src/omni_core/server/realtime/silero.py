"""Silero's voice-activity model, on the weights in its makers' package.

The package is never imported, since that would set torch to one thread for the whole process.
"""

from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from omni_core.media.audio import Samples

FRAME_MS = 32
_FRAME, _CONTEXT, _WINDOW = 512, 64, 256  # Samples, at 16 kHz.


class Silero:
    """One stream's state."""

    def __init__(self) -> None:
        self._context = np.zeros(_CONTEXT, np.float32)
        self._hidden = self._cell = np.zeros((1, 128), np.float32)

    def chance_of_speech(self, frame: Samples) -> float:
        """In the next `FRAME_MS` of the stream, at any rate."""
        places = np.arange(_FRAME) * (len(frame) / _FRAME)
        frame = np.interp(places, np.arange(len(frame)), frame).astype(np.float32)
        sound = np.concatenate([self._context, frame, frame[-2 : -2 - _CONTEXT : -1]])
        self._context = frame[-_CONTEXT:]
        windows = np.stack([sound[i : i + _WINDOW] for i in range(0, _FRAME, _WINDOW // 2)])
        x = np.hypot(*np.split(_layer(windows, "stft_conv.{}"), 2, axis=1))
        for number, stride in enumerate((1, 2, 2, 1), 1):
            x = np.concatenate([edge := np.zeros_like(x[:1]), x, edge])
            taps = np.stack([x[i : i + 3].T.ravel() for i in range(0, len(x) - 2, stride)])
            x = _layer(taps, f"conv{number}.{{}}").clip(0)
        gates = _layer(x, "lstm_cell.{}_ih") + _layer(self._hidden, "lstm_cell.{}_hh")
        enter, keep, new, leave = np.split(gates, 4, axis=1)
        self._cell = _sigmoid(keep) * self._cell + _sigmoid(enter) * np.tanh(new)
        self._hidden = _sigmoid(leave) * np.tanh(self._cell)
        return float(_sigmoid(_layer(self._hidden.clip(0), "final_conv.{}")).item())


@cache
def _weights() -> dict[str, Samples]:
    package = metadata.distribution("silero-vad")
    return load_file(str(package.locate_file("silero_vad/data/silero_vad_16k.safetensors")))


def _layer(rows: Any, name: str) -> Any:
    weight, bias = _weights()[name.format("weight")], _weights().get(name.format("bias"), 0)
    # Unlike `@`, this wakes no pool of threads to compete with the stages.
    return np.einsum("ti,oi->to", rows, weight.reshape(len(weight), -1)) + bias


def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)
