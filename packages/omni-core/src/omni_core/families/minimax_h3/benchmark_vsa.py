"""Times FastH3's sparse attention beside dense attention and torch's FlexAttention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from omni_core.api import BlockSparseAttention
from omni_core.bench.device import Comparison, DeviceSetup, device_suite
from omni_core.families.minimax_h3.vsa import Sparsity, sparse_attention
from omni_core.families.minimax_h3.vsa_tiles import VsaLayout
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.fused import fused_problem
from omni_core.kernels.reference_block_sparse import block_sparse_attention

_SPARSITY = Sparsity(0.9)
_PREFIX_TOKENS = 256
_GRID = (28, 24, 24)  # With the prefix, 16,384 tokens.
_TRIAL_GRID = (4, 4, 8)
_HEAD_DIM = 128


def _on_a_cpu(setup: DeviceSetup) -> Iterator[Comparison]:
    for dtype in (torch.float32, torch.bfloat16):
        yield from _comparisons(setup, _GRID, heads=4, dtype=dtype)


def _on_a_device(setup: DeviceSetup) -> Iterator[Comparison]:
    grid, heads = (_TRIAL_GRID, 1) if setup.is_trial else (_GRID, 56)
    yield from _comparisons(setup, grid, heads, setup.dtype)


def _comparisons(
    setup: DeviceSetup, grid: tuple[int, int, int], heads: int, dtype: torch.dtype
) -> Iterator[Comparison]:
    """Yields the operator alone, and then all of VSA, which adds tiling and coarse attention."""
    selector = setup.selector
    tokens = _PREFIX_TOKENS + math.prod(grid)
    layout = VsaLayout.of([_PREFIX_TOKENS], grid, _SPARSITY.tile_size).to(setup.device)
    query, key, value, gate = setup.random(4, 1, tokens, heads, _HEAD_DIM).to(dtype)

    def vsa(run: Callable[[BlockSparseAttention], Tensor]) -> Tensor:
        kept = _SPARSITY.kept(layout.video_tiles)
        return sparse_attention(run, layout, kept, query, key, value, gate)

    def dense() -> Tensor:
        return AttentionRequest(query, key, value).run(selector, None)[0]

    call = _operator_call(vsa)

    def kernels() -> list[str]:
        return [selector.choose(fused_problem(call), None).kernel.name]

    peers: dict[str, Callable[[], Tensor]] = {
        "reference": partial(block_sparse_attention, call),
        "omni's dense kernel": dense,
    }
    if grid != _TRIAL_GRID:  # Compiling it would take far longer than the whole trial.
        peers["FlexAttention"] = _flex_attention(call)
    sizes = f"{tokens:,} tokens, {heads} heads of {_HEAD_DIM}, {str(dtype).removeprefix('torch.')}"
    operator = partial(selector.apply, call)
    yield Comparison(f"block-sparse attention, {sizes}", operator, kernels, peers, dtype)

    peers = {"reference": partial(vsa, block_sparse_attention), "omni's dense kernel": dense}
    yield Comparison(f"all of VSA, {sizes}", partial(vsa, selector.apply), kernels, peers, dtype)


def _operator_call(vsa: Callable[..., Tensor]) -> BlockSparseAttention:
    """Returns VSA's calls, with the tiles that it chose, as one call for all of the heads."""
    calls = []

    def record(call: BlockSparseAttention) -> Tensor:
        calls.append(call)
        return call.input

    vsa(record)
    return replace(
        calls[0],
        input=torch.cat([call.input for call in calls], dim=2),
        key=torch.cat([call.key for call in calls], dim=2),
        value=torch.cat([call.value for call in calls], dim=2),
        chosen=torch.cat([call.chosen for call in calls], dim=1),
    )


def _flex_attention(call: BlockSparseAttention) -> Callable[[], Tensor]:
    """Returns compiled FlexAttention over the same blocks. None of them may have padding."""
    shape, first = call.shape, call.global_blocks
    sees = call.chosen.new_zeros(shape.batch, shape.heads, shape.blocks, shape.blocks)
    sees[:, :, :first] = sees[..., :first] = 1
    sees[:, :, first:].scatter_(3, call.chosen.long(), 1)
    counts = sees.sum(3, dtype=torch.int32)
    indices = sees.argsort(dim=3, descending=True, stable=True).int()
    # Every block is given as a full one, inside which FlexAttention applies no mask.
    mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts), indices.clone(), counts, indices, BLOCK_SIZE=call.block_size
    )
    query, key, value = (x.transpose(1, 2).contiguous() for x in (call.input, call.key, call.value))
    attend = partial(
        torch.compile(flex_attention, dynamic=False),
        block_mask=mask,
        scale=call.scale,
        kernel_options={"BLOCK_M": call.block_size, "BLOCK_N": call.block_size},
    )
    return lambda: attend(query, key, value).transpose(1, 2)


CPU_SUITE = replace(device_suite(_on_a_cpu), cpu_only=True)
DEVICE_SUITE = device_suite(_on_a_device)
