"""Draws cases for block-sparse attention. A dense mask in float64 gives their answers."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from omni_core.api import BlockSparseAttention, Problem
from omni_core.kernels.fused import fused_problem
from omni_core.kernels.selection import Choice, Selector
from omni_core.testing.case import Draw, Scenario


def exact_attention(call: BlockSparseAttention) -> Tensor:
    """Computes a call from its definition, on the host, and shares no code with any kernel."""
    query, key, value = (x.cpu().double() for x in (call.input, call.key, call.value))
    batch, slots, heads, _ = query.shape
    lengths, chosen = call.block_lengths.cpu(), call.chosen.cpu().long()
    block_of = torch.arange(slots) // call.block_size
    tokens = (torch.arange(slots) % call.block_size < lengths[block_of]).nonzero()[:, 0]
    output = torch.zeros(query.shape, dtype=torch.float64)
    for sample in range(batch):
        for head in range(heads):
            sees = torch.zeros(len(lengths), len(lengths), dtype=torch.bool)
            sees[: call.global_blocks] = sees[:, : call.global_blocks] = True
            sees[call.global_blocks :].scatter_(1, chosen[sample, head], True)
            mask = sees[block_of[tokens]][:, block_of[tokens]]
            scores = query[sample, tokens, head] @ key[sample, tokens, head].T * call.scale
            weights = scores.where(mask, -torch.inf).softmax(-1)
            output[sample, tokens, head] = weights @ value[sample, tokens, head]
    return output


@dataclass
class _BlockSparseCase:
    call: BlockSparseAttention

    def problem(self) -> Problem:
        return fused_problem(self.call)

    def run(self, selector: Selector, kernel: str | None) -> tuple[Tensor, Choice]:
        return selector.run(self.problem(), kernel, lambda kernel: self.call)

    def expected(self) -> tuple[Tensor, torch.dtype]:
        return exact_attention(self.call), self.call.input.dtype


def _strided(draw: Draw, values: Tensor) -> Tensor:
    """Returns the values as an input, in one of the layouts whose last dimension is dense."""
    values = values.to(draw.dtype)
    match draw.pick("plain", "heads first", "stacked", "misaligned"):
        case "heads first":
            return draw.as_input(values.transpose(1, 2).contiguous()).transpose(1, 2)
        case "stacked":  # As one product leaves the queries, keys and values.
            return draw.as_input(torch.stack([-values, values], dim=2))[:, :, 1]
        case "misaligned":
            return draw.as_input(torch.nn.functional.pad(values, (1, 2), value=torch.nan))[
                ..., 1:-2
            ]
    return draw.as_input(values)


def _case(
    draw: Draw,
    *,
    blocks: int,
    global_blocks: int,
    choices: int,
    sizes: tuple[int, ...] = (16, 32, 64),
    dims: tuple[int, ...] = (16, 40, 64, 128),
    batch: int = 1,
    heads: int = 1,
    is_padded: bool = True,
    sharpness: float = 1.0,
) -> _BlockSparseCase:
    """Draws a call whose choices are in no order, and whose padding holds NaN."""
    size, dim = draw.pick(*sizes), draw.pick(*dims)
    lengths = torch.full((blocks,), size, dtype=torch.int32)
    if is_padded:
        short = (1, size // 2 + 1, size - 1)
        lengths[:] = torch.tensor([draw.pick(size, draw.pick(*short)) for _ in range(blocks)])
        lengths[-1] = draw.pick(*short)
    is_token = (torch.arange(size) < lengths[:, None]).view(-1, 1, 1)
    query, key, value = (
        _strided(draw, torch.randn(batch, blocks * size, heads, dim).where(is_token, torch.nan))
        for _ in range(3)
    )
    others = blocks - global_blocks
    shuffled = torch.rand(batch, heads, others, max(others, choices)).argsort(-1)
    call = BlockSparseAttention(
        input=query,
        key=key,
        value=value,
        scale=sharpness
        * draw.pick(1.0, 0.5)
        * dim**-0.5,  # A kernel's default is not always right.
        block_size=size,
        block_lengths=draw.as_input(lengths),
        global_blocks=global_blocks,
        chosen=draw.as_input((shuffled[..., :choices] + global_blocks).int().contiguous()),
    )
    return _BlockSparseCase(call)


_FEW_BLOCKS = partial(_case, blocks=4, global_blocks=1, choices=2)

SCENARIOS = [
    Scenario("full blocks", partial(_FEW_BLOCKS, is_padded=False)),
    Scenario("short blocks", partial(_case, blocks=6, global_blocks=2, choices=2)),
    Scenario(
        "samples and heads", partial(_FEW_BLOCKS, choices=1, batch=2, heads=3, sizes=(16, 64))
    ),
    Scenario("no global blocks", partial(_FEW_BLOCKS, global_blocks=0, choices=1)),
    Scenario("only global blocks", partial(_case, blocks=3, global_blocks=3, choices=1)),
    Scenario("every block chosen", partial(_FEW_BLOCKS, choices=3)),
    Scenario("one block", partial(_case, blocks=1, global_blocks=0, choices=1)),
    Scenario("odd sizes", partial(_FEW_BLOCKS, sizes=(5, 27), dims=(7, 50))),
    Scenario("sharp scores", partial(_FEW_BLOCKS, sharpness=60.0)),
    Scenario("blocks of 64, heads of 128", partial(_FEW_BLOCKS, sizes=(64,), dims=(128,))),
    Scenario("large blocks", partial(_FEW_BLOCKS, sizes=(128, 150), choices=1), is_slow=True),
    Scenario("large heads", partial(_FEW_BLOCKS, dims=(192, 256)), is_slow=True),
    Scenario("many blocks", partial(_case, blocks=21, global_blocks=1, choices=3), is_slow=True),
]
