"""What conformance does not reach. Numbers come from Triton's interpreter, not from a GPU."""

from dataclasses import replace

import pytest
import torch

from omni_core.api import CacheLayout
from omni_core.testing.paged_steps import PagedChunk, exact_attention, paged_call
from support import error

LAYOUT = CacheLayout(tokens_first=True)


def attend(call):
    from omni_triton.paged_attention import paged_attention

    return paged_attention(call, stages=3)


def step(chunks, heads=(3, 1, 16), **options):
    return paged_call(chunks, LAYOUT, heads, torch.float16, **options)


def assert_right(call):
    expected, *caches = exact_attention(call)
    assert error(attend(call), expected) < 1e-3
    written = [call.key_cache.double(), call.value_cache.double()]
    torch.testing.assert_close(written, caches, rtol=0, atol=0, equal_nan=True)


def only(call, tokens, width=None):
    """Returns a step that has only some of a step's tokens, over the same cache."""
    names = ("input", "key", "value", "sequences", "positions")
    parts = {name: getattr(call, name)[tokens] for name in names}
    return replace(call, **parts, blocks=call.blocks[:, :width].contiguous(), batch=None)


@pytest.mark.parametrize("heads", [(2, 2, 64), (3, 1, 80), (20, 1, 96), (2, 1, 128), (5, 5, 256)])
def test_the_usual_head_sizes(heads):
    assert_right(step([PagedChunk(70, 1), PagedChunk(30, 9)], heads))


def test_splits_grow_once_there_are_as_many_as_it_merges():
    assert_right(step([PagedChunk(8192, 1)]))


@pytest.mark.parametrize("window", [1, 256, 257])
def test_keys_before_the_window_are_never_loaded(window):
    call = step([PagedChunk(400, 1), PagedChunk(400, 50)], window=window)
    hidden = torch.arange(401 - window)
    call.value_cache[call.blocks[:, hidden // 16], hidden % 16] = torch.nan
    assert_right(call)


def test_a_tile_finds_its_sequence_among_many():
    assert_right(step([PagedChunk(0, 2)] * 64 + [PagedChunk(3, 70)], (1, 1, 136)))


def test_a_sequence_gives_the_same_bits_alone_and_in_any_batch():
    call = step([PagedChunk(5, 50), PagedChunk(600, 1), PagedChunk(1100, 1)], width=128)
    mixed = attend(call)
    assert torch.equal(attend(only(call, slice(50, 52))), mixed[50:])
    assert torch.equal(attend(only(call, slice(50, 51), width=38)), mixed[50:51])
    assert torch.equal(attend(only(call, slice(0, 50), width=4)), mixed[:50])


def test_a_slot_may_lie_beyond_32_bit_offsets():
    call = step([PagedChunk(20, 1), PagedChunk(20, 3)])
    expected = attend(call)
    first_block = 2**31 // call.key_cache[0].numel()
    # The two caches overlap, and only their ends are touched, so they take almost no memory.
    size = first_block + len(call.key_cache)
    memory = torch.empty((size + len(call.key_cache), 16, 1, 16), dtype=torch.float16)
    keys, values = memory[:size], memory[-size:]
    keys[first_block:], values[first_block:] = call.key_cache, call.value_cache
    moved = {"key_cache": keys, "value_cache": values, "blocks": call.blocks + first_block}
    assert torch.equal(attend(replace(call, **moved, batch=None)), expected)
