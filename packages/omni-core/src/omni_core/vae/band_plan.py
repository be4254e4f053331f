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
_ROW_MULTIPLE = 6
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
    """For whole activations on the device. Those that do not fit wait on the host or on disk."""
    peak_bytes: int
    """The most that is expected on the device, apart from the input and the output."""
    least_bytes: int
    """What the thinnest bands would take, with no whole activation on the device."""
    rows: int
    """The height of a band at the picture's full size."""

    def band_rows(self, pass_: Pass, width: int) -> int:
        """Returns how many rows of output a pass makes at a time, from an input of that width."""
        return _band_rows(pass_, width, self.itemsize, self.working_bytes)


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
    thinnest = max(  # Such a band also reads one row above and one below.
        (_ROW_MULTIPLE + 2) * _row_bytes(pass_, width, itemsize) for pass_, _, width in sized_passes
    )
    keys_and_values = max(
        2 * height * width * pass_.channels[0] * itemsize if isinstance(pass_, AttentionPass) else 0
        for pass_, height, width in sized_passes
    )
    most_useful = (
        _MOST_BYTES_A_THREAD * torch.get_num_threads() if on_cpu else _MOST_BYTES_ON_A_DEVICE
    )
    whole_share = max(
        math.ceil(height * pass_.zoom / ranks + _ROW_MULTIPLE) * _row_bytes(pass_, width, itemsize)
        for pass_, height, width in sized_passes
    )
    # The running band gets half of the room, if it can use that much.
    working = int(max(min((room - keys_and_values) / 2, most_useful, whole_share), thinnest))
    resident = max(room - keys_and_values - working, 0)
    resident_peak = _resident_peak(sized_passes, itemsize, ranks, resident)
    widest, height, width = max(sized_passes, key=lambda item: (item[2], item[0].channels[0]))
    return BandPlan(
        passes=passes,
        itemsize=itemsize,
        working_bytes=working,
        resident_bytes=resident,
        peak_bytes=working + keys_and_values + resident_peak,
        least_bytes=thinnest + keys_and_values,
        rows=min(_band_rows(widest, width, itemsize, working), math.ceil(height / ranks)),
    )


def _input_sizes(passes: Sequence[Pass], size: tuple[int, int]) -> Iterator[tuple[Pass, int, int]]:
    """Yields each pass with its input's height and width."""
    height, width = size
    for pass_ in passes:
        yield pass_, height, width
        height, width = int(height * pass_.zoom), int(width * pass_.zoom)


def _row_bytes(pass_: Pass, width: int, itemsize: int) -> int:
    """Returns what each row of a band's output costs while it is computed."""
    read = pass_.channels[0] * width / pass_.zoom
    written = pass_.channels[1] * width * pass_.zoom
    copies = _COPIES_WITH_NO_NORM if pass_.norm is None else _COPIES
    return math.ceil(copies * (read + written) * itemsize)


def _band_rows(pass_: Pass, width: int, itemsize: int, working_bytes: int) -> int:
    fitting = working_bytes // _row_bytes(pass_, width, itemsize)
    rows = max(fitting // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
    # An upsampler also computes the four rows of its context, and they are thrown away.
    return max(rows - 4, 8) if pass_.zoom > 1 else rows


def _resident_peak(
    sized_passes: Sequence[tuple[Pass, int, int]], itemsize: int, ranks: int, room: float
) -> int:
    """Returns the most that stays on the device, if each activation does when it has room."""
    peak = input_bytes = 0
    for pass_, height, width in sized_passes:
        if pass_.in_place:
            continue
        rows = math.ceil(height * pass_.zoom / ranks)
        output_bytes = rows * int(width * pass_.zoom) * pass_.channels[1] * itemsize
        if input_bytes + output_bytes > room:
            output_bytes = 0  # It waits elsewhere.
        peak = max(peak, input_bytes + output_bytes)
        input_bytes = output_bytes
    return peak
