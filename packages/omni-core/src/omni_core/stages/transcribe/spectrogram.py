"""Computes Whisper's log-mel spectrogram, and spends no time on the silence that pads a window."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.media.samples import Samples

_LEAST_POWER = 1e-10
_DYNAMIC_RANGE = 8.0


class LogMel:
    """A LogMel gives what a model's feature extractor does."""

    def __init__(self, feature_extractor: Any) -> None:
        self._fft_size: int = feature_extractor.n_fft
        self._hop: int = feature_extractor.hop_length
        self._window_samples: int = feature_extractor.n_samples
        self._filters = torch.from_numpy(feature_extractor.mel_filters).float()
        self._taper = torch.hann_window(self._fft_size)

    def __call__(self, samples: Samples) -> Tensor:
        """Returns the spectrogram of a whole window that starts so, as [frames, mel bins]."""
        silence = min(self._window_samples - len(samples), 2 * self._fft_size)
        sound = functional.pad(torch.from_numpy(samples), (0, silence))
        bins = torch.stft(sound, self._fft_size, self._hop, window=self._taper, return_complex=True)
        bins = bins.T[:-1]
        power = (bins.real.square() + bins.imag.square()) @ self._filters
        power = functional.pad(power, (0, 0, 0, self._window_samples // self._hop - len(power)))
        levels = power.clamp_(min=_LEAST_POWER).log10_()
        return (levels.clamp_(min=levels.max() - _DYNAMIC_RANGE) + 4) / 4
