"""The reference for paged attention. Its path for accelerators runs on the CPU here."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from omni_core.api import CacheLayout
from omni_core.kernels.reference_decoding import attend_batched, attend_each, write_cache
from omni_core.testing.paged_steps import PagedChunk, exact_attention, paged_call

HEADS = (6, 2, 8)
STEPS = {
    "decode": [
        PagedChunk(0, 1),
        PagedChunk(15, 1),
        PagedChunk(16, 1),
        PagedChunk(200, 1),
        PagedChunk(3, 1),
    ],
    "mixed": [
        PagedChunk(9, 1),
        PagedChunk(140, 1),
        PagedChunk(0, 1),
        PagedChunk(0, 37),
        PagedChunk(130, 5),
        PagedChunk(2, 5),
    ],
    "shared": [
        PagedChunk(0, 40),
        PagedChunk(32, 3, shared_blocks=1),
        PagedChunk(32, 1, shared_blocks=1),
    ],
}


def assert_exact(attend, call):
    expected = exact_attention(call)
    write_cache(call, call.key, call.value)
    found = attend(call), call.key_cache, call.value_cache
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert found[0].isfinite().all()


@pytest.mark.parametrize("attend", [attend_each, attend_batched])
@pytest.mark.parametrize("layout", [CacheLayout(), CacheLayout(32, tokens_first=True)])
@pytest.mark.parametrize("step", STEPS)
def test_both_paths_follow_the_definition(attend, layout, step):
    for options in ({}, {"window": 1}, {"window": 20, "softcap": 2.0}, {"softcap": 2.0}):
        call = paged_call(STEPS[step], layout, HEADS, torch.float64, **options)
        assert_exact(attend, call)
        assert_exact(attend, replace(call, batch=None))


@pytest.fixture
def attention_shapes(monkeypatch):
    """The shapes of the queries and keys that torch's attention is given."""
    shapes, stock = [], functional.scaled_dot_product_attention

    def record(query, key, *args, **options):
        shapes.append((query.shape, key.shape))
        return stock(query, key, *args, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", record)
    return shapes


def test_a_decode_step_is_one_attention_that_ignores_the_hosts_lengths(attention_shapes):
    call = paged_call(STEPS["decode"], CacheLayout(), HEADS, torch.float64, width=16)
    call.batch.host_lengths = [1] * 5
    assert_exact(attend_batched, call)
    assert attention_shapes == [((5, 2, 3, 8), (5, 2, 256, 8))]


def test_many_lengths_share_a_few_shapes(attention_shapes):
    for length in range(2, 250, 3):
        chunks = [PagedChunk(length, 1)] * (length % 4 + 5) + [PagedChunk(0, length)]
        attend_batched(paged_call(chunks, CacheLayout(), HEADS, torch.float32))
    assert len(set(attention_shapes)) == 7  # Five for the prefills, and two for the decodes.


@pytest.mark.parametrize("step", STEPS)
def test_scratch_memory_is_bounded(step, attention_shapes):
    in_parts = partial(attend_batched, scratch=8192)
    assert_exact(in_parts, paged_call(STEPS[step], CacheLayout(), HEADS, torch.float64))
    for query, key in attention_shapes:
        assert key.numel() <= 8192
        assert query[:3].numel() * key[2] <= 8192


def test_layers_with_other_windows_may_share_a_batch():
    call = paged_call(STEPS["mixed"], CacheLayout(), HEADS, torch.float64)
    for window in (None, 7, None):
        assert_exact(attend_batched, replace(call, window=window))
