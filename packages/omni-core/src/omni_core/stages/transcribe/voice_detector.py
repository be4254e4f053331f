"""Finds the speech in a recording with Silero's voice-activity model, many frames at a time."""

from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from omni_core.media import silero
from omni_core.media.samples import Samples

_START_PROBABILITY = 0.5
_END_PROBABILITY = 0.35
_SILENT_AMPLITUDE = 1e-4
_USUAL_PEAK = 0.5
_MAX_GAIN = 100
_MAX_FURTHER_GAIN = 10
_NEARBY_FRAMES = 32
_RECENT_FRAMES = 320


def has_sound(frames: Samples) -> NDArray[np.bool_]:
    """Returns which of [frames, samples] are not digital silence."""
    is_sound: NDArray[np.bool_] = np.ptp(frames, axis=1) >= _SILENT_AMPLITUDE
    return is_sound


class VoiceDetector:
    """A VoiceDetector follows one recording at 16 kHz, and keeps its state between calls."""

    def __init__(self) -> None:
        self._context = torch.zeros(1, silero.CONTEXT_SAMPLES)
        self._state: tuple[Tensor, Tensor] | None = None
        self._is_speaking = False
        self._recent_peaks = np.zeros(0, np.float32)

    def __call__(self, frames: Samples) -> NDArray[np.bool_]:
        """Returns which of the recording's next frames, [frames, samples], have speech."""
        is_speech = np.zeros(len(frames), np.bool_)
        for index, probability in enumerate(self.probabilities(self._amplified(frames)).tolist()):
            threshold = _END_PROBABILITY if self._is_speaking else _START_PROBABILITY
            self._is_speaking = is_speech[index] = probability >= threshold
        return is_speech

    @torch.inference_mode()
    def probabilities(self, frames: Samples) -> Tensor:
        """Returns the probability of speech in each of the recording's next frames."""
        weights = _weights()
        x = torch.from_numpy(frames)
        contexts = torch.cat([self._context, x[:, -silero.CONTEXT_SAMPLES :]])
        self._context = contexts[-1:]
        x = functional.pad(torch.cat([contexts[:-1], x], 1), (0, silero.CONTEXT_SAMPLES), "reflect")
        windows = x.unfold(1, silero.WINDOW_SAMPLES, silero.WINDOW_SAMPLES // 2)
        x = torch.hypot(*functional.linear(windows, weights["stft_conv.weight"]).chunk(2, dim=2))
        for number, stride in enumerate(silero.CONVOLUTION_STRIDES, 1):
            taps = functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)
            weight, bias = weights[f"conv{number}.weight"], weights[f"conv{number}.bias"]
            x = functional.linear(taps, weight, bias).relu_()
        x, self._state = _lstm()(x, self._state)
        x = functional.linear(x.relu(), weights["final_conv.weight"], weights["final_conv.bias"])
        return x.sigmoid().flatten()

    def _amplified(self, frames: Samples) -> Samples:
        """Brings a quiet recording up to a usual level, since the model would miss its speech.

        A quiet stretch, such as a question from the audience, gets some more.
        """
        frames = frames - frames.mean()
        peaks = np.concatenate([self._recent_peaks, np.abs(frames).max(axis=1)])
        self._recent_peaks = peaks[-_RECENT_FRAMES:]
        loudest = max(float(peaks.max()), _USUAL_PEAK / _MAX_GAIN)
        neighbours = sliding_window_view(np.pad(peaks, _NEARBY_FRAMES), 2 * _NEARBY_FRAMES + 1)
        nearby = neighbours[-len(frames) :].max(axis=1)
        gains = _USUAL_PEAK / np.maximum(nearby, loudest / _MAX_FURTHER_GAIN)
        amplified: Samples = frames * np.maximum(gains, 1)[:, None]
        return amplified


@cache
def _weights() -> dict[str, Tensor]:
    """Returns the model's tensors, with each convolution's as a matrix."""
    tensors = {name: torch.from_numpy(array) for name, array in silero.weights().items()}
    return {name: x.flatten(1) if x.ndim > 1 else x for name, x in tensors.items()}


@cache
def _lstm() -> nn.LSTM:
    lstm = nn.LSTM(silero.HIDDEN_SIZE, silero.HIDDEN_SIZE, device="meta")
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    tensors = {f"{name}_l0": _weights()[f"lstm_cell.{name}"] for name in names}
    lstm.requires_grad_(False).load_state_dict(tensors, assign=True)
    return lstm.eval()
