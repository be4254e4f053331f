"""Draws cases for paged attention, in the cache layout that a kernel declares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from omni_core.api import PagedAttention, Problem
from omni_core.kernels.fused import fused_problem
from omni_core.kernels.selection import Choice, Selector
from omni_core.testing.case import Draw, Scenario
from omni_core.testing.paged_steps import PagedChunk, exact_attention, paged_call
from omni_core.testing.subject import expect


@dataclass
class _PagedCase:
    call: PagedAttention

    @cached_property
    def _exact(self) -> tuple[Tensor, Tensor, Tensor]:
        return exact_attention(self.call)

    def problem(self) -> Problem:
        return fused_problem(self.call)

    def expected(self) -> tuple[Tensor, torch.dtype]:
        return self._exact[0], self.call.input.dtype

    def run(self, selector: Selector, kernel: str | None) -> tuple[Tensor, Choice]:
        call, layout = self.call, self.call.layout
        expected = layout.by_token(*self._exact[1:])
        output, choice = selector.run(self.problem(), kernel, lambda kernel: call)
        found = layout.by_token(call.key_cache.cpu(), call.value_cache.cpu())
        is_free = self._free_slots()
        for name, cache, exact in zip(("key", "value"), found, expected, strict=True):
            is_right = ((cache == exact) | (cache.isnan() & exact.isnan())).flatten(2).all(2)
            wrong = int((~is_right & ~is_free).sum())
            expect(not wrong, f"it left {wrong} slots of the {name} cache wrong")
        return output, choice

    def _free_slots(self) -> Tensor:
        """Returns the slots that a kernel may overwrite, as [blocks, block_tokens]."""
        batch, block_tokens = self.call.by_sequence(), self.call.layout.block_tokens
        is_free = torch.zeros(len(self.call.key_cache), block_tokens, dtype=torch.bool)
        for table, length in zip(batch.blocks.tolist(), batch.lengths.tolist(), strict=True):
            block, place = divmod(length - 1, block_tokens)
            is_free[table[block], place + 1 :] = True
        return is_free


def _case(draw: Draw, chunks: list[PagedChunk], has_spare_width: bool = False) -> _PagedCase:
    """Draws the heads, features and inputs of a step."""
    layout = draw.limits.cache_layout
    longest = max(chunk.cached + chunk.new for chunk in chunks)
    is_long = longest > 500
    key_heads, group = draw.pick((1, 1), (1, 4)) if is_long else draw.pick((1, 1), (3, 1), (2, 7))
    dim = draw.pick(16, 64, 64, 80, 96, 128, 128, 256)
    call = paged_call(
        chunks,
        layout,
        (key_heads * group, key_heads, dim),
        draw.dtype,
        draw.device,
        width=2 * (longest // layout.block_tokens + 1) if has_spare_width else None,
        window=(300 if is_long else draw.pick(1, 20)) if draw.maybe("window") else None,
        softcap=2.0 if draw.maybe("softcap") else None,
    )
    call.input, call.key, call.value = (
        draw.tensor(*x.shape) for x in (call.input, call.key, call.value)
    )
    call.scale *= draw.pick(1.0, 0.5)  # A kernel's own default is not always right.
    batch = call.by_sequence()
    draw.inputs += [call.sequences, call.positions]
    draw.inputs += [batch.blocks, batch.offsets, batch.lengths, batch.slots]
    return _PagedCase(call)


def _chunks(draw: Draw, *new_counts: int) -> list[PagedChunk]:
    """Draws sequences that end before, on and after the edge of a block."""
    block = draw.limits.cache_layout.block_tokens
    return [PagedChunk(draw.pick(0, 1, block - 1, block, 2 * block + 5), new) for new in new_counts]


def _decode(draw: Draw) -> _PagedCase:
    return _case(draw, _chunks(draw, 1, 1, 1))


def _prefill(draw: Draw) -> _PagedCase:
    return _case(draw, _chunks(draw, *draw.pick((70,), (3, 3))))


def _mixed(draw: Draw) -> _PagedCase:
    return _case(draw, _chunks(draw, 1, 40, 1, 2), has_spare_width=True)


def _by_token(draw: Draw) -> _PagedCase:
    """Draws a call with no `batch`, whose sequences do not come in the order of its table."""
    call = _case(draw, _chunks(draw, 2, 1, 9)).call
    blocks = draw.as_input(call.blocks.cpu().flip(0))
    sequences = draw.as_input(2 - call.sequences.cpu())
    return _PagedCase(replace(call, blocks=blocks, sequences=sequences, batch=None))


def _shared_blocks(draw: Draw) -> _PagedCase:
    """Draws sequences that read a block which another one writes in the same step."""
    block = draw.limits.cache_layout.block_tokens
    readers = [PagedChunk(block, 1, shared_blocks=1), PagedChunk(block + 2, 4, shared_blocks=1)]
    return _case(draw, [PagedChunk(block - 5, 8), *readers])


def _long_decode(draw: Draw) -> _PagedCase:
    return _case(draw, [PagedChunk(1100, 1), PagedChunk(2, 1), PagedChunk(511, 1)])


def _long_mixed(draw: Draw) -> _PagedCase:
    return _case(draw, [PagedChunk(600, 1), PagedChunk(530, 35)])


def _replayed_decode(draw: Draw) -> _PagedCase:
    """Draws a step as a graph replays it: the host still has the lengths of the capture."""
    case = _case(
        draw, [PagedChunk(600, 1), *_chunks(draw, 1), PagedChunk(0, 1)], has_spare_width=True
    )
    if draw.limits.capturable:
        case.call.by_sequence().host_lengths = [1, 1, 1]
    return case


def _read_only(draw: Draw) -> _PagedCase:
    """Draws cross-attention, in which neighbouring sequences may have the same blocks.

    A kernel that does not declare it gets a decode step.
    """
    if "read_only" not in draw.limits.features:
        return _decode(draw)
    block = draw.limits.cache_layout.block_tokens
    length = 2 * block + 5
    twins = [PagedChunk(length - 1, 1, shared_blocks=3)] * draw.pick(1, 13)
    case = _case(draw, [PagedChunk(length - 1, 1), *twins, PagedChunk(length - 1, 1)])
    call = case.call
    call.key, call.value = call.key[:0], call.value[:0]
    is_narrow = draw.dtype == torch.float32 and draw.maybe("float16_cache")
    call.key_cache, call.value_cache = (
        cache.nan_to_num(0).to(torch.float16 if is_narrow else draw.dtype)
        for cache in (call.key_cache, call.value_cache)
    )
    draw.inputs += [call.key_cache, call.value_cache]
    return case


def _scenarios(title: str, make: Callable[[Draw], _PagedCase], count: int) -> list[Scenario]:
    return [Scenario(f"{title} {number}", make) for number in range(count)]


SCENARIOS = [
    *_scenarios("decode", _decode, 3),
    *_scenarios("prefill", _prefill, 2),
    *_scenarios("mixed", _mixed, 2),
    Scenario("described by token", _by_token),
    Scenario("shared blocks", _shared_blocks),
    *_scenarios("read only", _read_only, 3),
    Scenario("long decode", _long_decode, is_slow=True),
    Scenario("long and mixed", _long_mixed, is_slow=True),
    Scenario("replayed decode", _replayed_decode, is_slow=True),
]
