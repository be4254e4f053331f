"""Defines decoded audio, and checks the limits on it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_core.api import InputError

MAX_HOURS = 12
MIN_RATE, MAX_RATE = 4000, 384000
MAX_CHANNELS = 32
MAX_PEAK = 16
"""Full scale is 1. Lossy codecs and float recorders overshoot it."""

Samples = NDArray[np.float32]


class Block(NamedTuple):
    """A Block is a stretch of decoded audio at one sample rate."""

    samples: Samples
    """[channels, samples]."""
    rate: int


def to_float(samples: NDArray[Any]) -> Samples:
    """Returns floats from -1 to 1, given floats or integers at their type's full scale."""
    kind = samples.dtype.kind
    bits = samples.dtype.itemsize * 8
    if kind == "f":
        with np.errstate(over="ignore"):  # `check_peak` refuses infinity.
            return samples.astype(np.float32)
    if kind not in "iu" or bits > 32:
        raise InputError(
            f"Samples of {samples.dtype} have no known full scale. Give floats from -1 to 1, or "
            "integers of 8, 16 or 32 bits."
        )
    midpoint = np.float32(1 if kind == "u" else 0)
    return samples.astype(np.float32) / np.float32(2 ** (bits - 1)) - midpoint


def check_peak(samples: Samples) -> None:
    """Refuses samples that are not finite, or are far beyond full scale."""
    peak = np.abs(samples).max()
    if np.isnan(peak) or peak > MAX_PEAK:
        problem = f"reach {peak:g}" if np.isfinite(peak) else "include NaN or infinity"
        raise InputError(f"The sound's samples {problem}. Give finite ones, from -1 to 1.")


def check_limits(rate: int, channels: int, seconds: float) -> None:
    """Refuses audio whose rate, channel count or length is out of range."""
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"The sound's rate is {rate} Hz. Give {MIN_RATE} to {MAX_RATE} Hz.")
    if not 1 <= channels <= MAX_CHANNELS:
        raise InputError(f"The sound has {channels} channels. Give 1 to {MAX_CHANNELS}.")
    if seconds > MAX_HOURS * 3600:
        raise InputError(
            f"The sound is over {MAX_HOURS} hours long, with any gaps in its timestamps. Cut it "
            "into parts."
        )
