"""What decoded sound looks like, and the limits on it."""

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
    samples: Samples
    """[channels, samples]."""
    rate: int


def to_float(samples: NDArray[Any]) -> Samples:
    """Floats from -1 to 1, from floats or from integers at their type's full scale."""
    kind, bits = samples.dtype.kind, samples.dtype.itemsize * 8
    if kind == "f":
        with np.errstate(over="ignore"):  # `check_peak` refuses infinity.
            return samples.astype(np.float32)
    if kind not in "iu" or bits > 32:
        raise InputError(
            f"Samples of {samples.dtype} have no known full scale. Give floats from -1 to 1, or "
            "integers of 8, 16 or 32 bits."
        )
    return samples.astype(np.float32) / np.float32(2 ** (bits - 1)) - np.float32(kind == "u")


def check_peak(samples: Samples) -> None:
    if not (peak := np.abs(samples).max()) <= MAX_PEAK:
        found = f"reach {peak:g}" if np.isfinite(peak) else "include NaN or infinity"
        raise InputError(f"The sound's samples {found}. Give finite ones, from -1 to 1.")


def check_limits(rate: int, channels: int, seconds: float) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"The sound's rate is {rate} Hz. Give {MIN_RATE} to {MAX_RATE} Hz.")
    if not 1 <= channels <= MAX_CHANNELS:
        raise InputError(f"The sound has {channels} channels. Give 1 to {MAX_CHANNELS}.")
    if seconds > MAX_HOURS * 3600:
        raise InputError(
            f"The sound is over {MAX_HOURS} hours long, with any gaps in its timestamps. Cut it "
            "into parts."
        )
