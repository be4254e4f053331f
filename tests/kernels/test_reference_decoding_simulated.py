"""What the reference for paged attention asks of a device. The counts are simulated."""

from dataclasses import replace

import pytest
import torch

from omni_core.api import CacheLayout
from omni_core.kernels.reference_decoding import paged_attention
from omni_core.testing.paged_steps import PagedChunk, exact_attention, paged_call
from support import error

pytestmark = pytest.mark.simulated


def step(simulated, chunks, **options):
    return paged_call(chunks, CacheLayout(), (4, 2, 8), torch.float32, simulated.device, **options)


def counted(simulated, call):
    expected = exact_attention(call)[0]
    with simulated.counting() as counts:
        output = paged_attention(call)
    assert error(output.cpu(), expected) < 1e-5
    return counts


@pytest.mark.parametrize("options", [{}, {"window": 9, "softcap": 2.0}])
def test_a_decode_step_never_waits_and_its_launches_do_not_grow(simulated, options):
    few, many = (
        counted(simulated, step(simulated, [PagedChunk(7 * n, 1) for n in range(size)], **options))
        for size in (2, 40)
    )
    assert (few.waits, many.waits, many.uploads) == ({}, {}, 0)
    assert many.launches == few.launches


def test_a_mixed_step_never_waits(simulated):
    counts = counted(
        simulated, step(simulated, [PagedChunk(5, 1), PagedChunk(0, 37), PagedChunk(20, 1)])
    )
    assert (counts.waits, counts.uploads) == ({}, 0)


def test_later_layers_reuse_the_first_ones_indices(simulated):
    call = step(simulated, [PagedChunk(5, 1)] * 4)
    counted(simulated, call)
    assert counted(simulated, call).launches.total() <= 7


def test_a_captured_step_follows_its_tensors(simulated):
    call = step(simulated, [PagedChunk(150, 1), PagedChunk(40, 1)])
    lengths = call.batch.lengths.clone()
    call.batch = replace(call.batch, lengths=torch.ones_like(lengths), host_lengths=[1, 1])
    replay, output = simulated.platform.capture(lambda: paged_attention(call))
    call.batch.lengths.copy_(lengths)
    replay()
    assert error(output.cpu(), exact_attention(call)[0]) < 1e-5
