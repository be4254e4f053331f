"""Divides the memory of exact tiling between the band that is running and the rows that wait."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from omni_core.vae.passes import AttentionPass, Pass

# A pass holds about this many copies of a band's input and output at once: as they are read,
# normalized and computed, with the allocator's slack as measured on a CPU.
_COPIES = 5
_COPIES_WITH_NO_NORM = 3
# The CPU's convolution computes six rows at a time, so other heights waste part of its work.
_ROW_STEP = 6
# Larger bands are hardly faster, so further memory goes to the activations.
_MOST_BYTES_A_THREAD = 128 * 2**20
_MOST_BYTES_ON_A_DEVICE = 2 * 2**30


@dataclass(frozen=True, kw_only=True)
class BandPlan:
    """A BandPlan says how thick a VAE's bands are, and how many activations stay on the device."""

    passes: Sequence[Pass]
    itemsize: int
    working_bytes: int
    """For the band that is running."""
    resident_bytes: float
    """For whole activations on the device. Those that do not fit wait elsewhere."""
    peak_bytes: int
    """The most that is expected on the device, apart from the input and the output."""
    least_bytes: int
    """What the thinnest bands would take, with every activation elsewhere."""
    rows: int
    """The height of a band at the picture's full size."""

    def band_rows(self, step: Pass, width: int) -> int:
        """Returns how many rows of output a pass makes at a time, from an input of that width."""
        return _band_rows(step, width, self.itemsize, self.working_bytes)


def plan_bands(
    passes: Sequence[Pass],
    size: tuple[int, int],
    itemsize: int,
    room: float,
    ranks: int,
    on_cpu: bool,
) -> BandPlan:
    """Returns the plan for an input of that height and width, in `room` bytes.

    Each rank has an equal share of the rows.
    """
    sized_passes = list(_input_sizes(passes, size))
    thinnest = max(
        (_ROW_STEP + 2) * _row_bytes(step, width, itemsize) for step, _, width in sized_passes
    )
    keys_and_values = max(
        2 * height * width * step.channels[0] * itemsize if isinstance(step, AttentionPass) else 0
        for step, height, width in sized_passes
    )
    most = _MOST_BYTES_A_THREAD * torch.get_num_threads() if on_cpu else _MOST_BYTES_ON_A_DEVICE
    whole_share = max(
        math.ceil(height * step.zoom / ranks + _ROW_STEP) * _row_bytes(step, width, itemsize)
        for step, height, width in sized_passes
    )
    working = int(max(min((room - keys_and_values) / 2, most, whole_share), thinnest))
    resident = max(room - keys_and_values - working, 0)
    widest, height, width = max(sized_passes, key=lambda item: (item[2], item[0].channels[0]))
    return BandPlan(
        passes=passes,
        itemsize=itemsize,
        working_bytes=working,
        resident_bytes=resident,
        peak_bytes=working
        + keys_and_values
        + _resident_peak(sized_passes, itemsize, ranks, resident),
        least_bytes=thinnest + keys_and_values,
        rows=min(_band_rows(widest, width, itemsize, working), math.ceil(height / ranks)),
    )


def _input_sizes(passes: Sequence[Pass], size: tuple[int, int]) -> Iterator[tuple[Pass, int, int]]:
    """Yields each pass with its input's height and width."""
    height, width = size
    for step in passes:
        yield step, height, width
        height, width = int(height * step.zoom), int(width * step.zoom)


def _row_bytes(step: Pass, width: int, itemsize: int) -> int:
    """Returns what each row of a band's output costs while it is computed."""
    read = step.channels[0] * width / step.zoom
    written = step.channels[1] * width * step.zoom
    copies = _COPIES_WITH_NO_NORM if step.norm is None else _COPIES
    return math.ceil(copies * (read + written) * itemsize)


def _band_rows(step: Pass, width: int, itemsize: int, working_bytes: int) -> int:
    fitting = working_bytes // _row_bytes(step, width, itemsize)
    rows = max(fitting // _ROW_STEP, 1) * _ROW_STEP
    # An upsampler also computes the four rows of its context, and they are thrown away.
    return max(rows - 4, 8) if step.zoom > 1 else rows


def _resident_peak(
    sized_passes: Sequence[tuple[Pass, int, int]], itemsize: int, ranks: int, room: float
) -> int:
    """Returns the most that stays on the device, if each activation does when it has room."""
    peak = input_bytes = 0
    for step, height, width in sized_passes:
        if step.in_place:
            continue
        rows = math.ceil(height * step.zoom / ranks)
        output_bytes = rows * int(width * step.zoom) * step.channels[1] * itemsize
        if input_bytes + output_bytes > room:
            output_bytes = 0  # It waits elsewhere.
        peak = max(peak, input_bytes + output_bytes)
        input_bytes = output_bytes
    return peak
