"""Reads Silero's voice-activity model from its makers' package, and runs it on live audio.

The package is never imported, since that would set torch to one thread for the whole process.
"""

from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from omni_core.media.samples import Samples

SAMPLE_RATE = 16000
FRAME_MS = 32
FRAME_SAMPLES = 512
CONTEXT_SAMPLES = 64
WINDOW_SAMPLES = 256
HIDDEN_SIZE = 128
CONVOLUTION_STRIDES = (1, 2, 2, 1)


class Silero:
    """A Silero detects speech in one stream, and carries the model's state between its frames."""

    def __init__(self) -> None:
        self._context = np.zeros(CONTEXT_SAMPLES, np.float32)
        self._hidden = self._cell = np.zeros((1, HIDDEN_SIZE), np.float32)

    def speech_probability(self, frame: Samples) -> float:
        """Returns the probability of speech in the stream's next `FRAME_MS`, given at any rate."""
        positions = np.arange(FRAME_SAMPLES) * (len(frame) / FRAME_SAMPLES)  # This resamples it.
        frame = np.interp(positions, np.arange(len(frame)), frame).astype(np.float32)
        reflection = frame[-2 : -2 - CONTEXT_SAMPLES : -1]
        padded = np.concatenate([self._context, frame, reflection])
        self._context = frame[-CONTEXT_SAMPLES:]
        windows = np.stack(
            [padded[i : i + WINDOW_SAMPLES] for i in range(0, FRAME_SAMPLES, WINDOW_SAMPLES // 2)]
        )
        x = np.hypot(*np.split(_layer(windows, "stft_conv.{}"), 2, axis=1))
        for number, stride in enumerate(CONVOLUTION_STRIDES, 1):
            padding = np.zeros_like(x[:1])
            x = np.concatenate([padding, x, padding])
            taps = np.stack([x[i : i + 3].T.ravel() for i in range(0, len(x) - 2, stride)])
            x = _layer(taps, f"conv{number}.{{}}").clip(0)
        gates = _layer(x, "lstm_cell.{}_ih") + _layer(self._hidden, "lstm_cell.{}_hh")
        input_gate, forget_gate, candidate, output_gate = np.split(gates, 4, axis=1)
        self._cell = _sigmoid(forget_gate) * self._cell + _sigmoid(input_gate) * np.tanh(candidate)
        self._hidden = _sigmoid(output_gate) * np.tanh(self._cell)
        return float(_sigmoid(_layer(self._hidden.clip(0), "final_conv.{}")).item())


@cache
def weights() -> dict[str, Samples]:
    """Returns the model's tensors, by name."""
    package = metadata.distribution("silero-vad")
    return load_file(str(package.locate_file("silero_vad/data/silero_vad_16k.safetensors")))


def _layer(rows: Any, name: str) -> Any:
    """Applies a linear layer. `name` has `{}` where "weight" or "bias" goes."""
    weight, bias = weights()[name.format("weight")], weights().get(name.format("bias"), 0)
    # Unlike `@`, this wakes no pool of threads to compete with the stages.
    return np.einsum("ti,oi->to", rows, weight.reshape(len(weight), -1)) + bias


def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)
