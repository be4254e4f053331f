"""Block-sparse attention on each instruction set, against a dense mask in float64."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.dlpack import to_dlpack

from omni_core.api import BlockSparseAttention
from omni_core.kernels.fused import fused_problem
from omni_core.kernels.platforms import open_platform
from omni_core.testing.block_sparse_cases import exact_attention
from omni_cpu import _native
from omni_cpu.kernels.block_sparse import attend_blocks
from support import error


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def sparse_call(batch=1, heads=2, blocks=5, size=64, dim=128, global_blocks=1, choices=2):
    """Returns a call whose blocks have any length, and whose padding holds NaN."""
    lengths = torch.randint(1, size + 1, (blocks,), dtype=torch.int32)
    is_token = (torch.arange(size) < lengths[:, None]).view(-1, 1, 1)
    query, key, value = torch.randn(3, batch, blocks * size, heads, dim).where(is_token, torch.nan)
    others = blocks - global_blocks
    shuffled = torch.rand(batch, heads, others, max(others, 1)).argsort(-1)
    return BlockSparseAttention(
        input=query,
        key=key,
        value=value,
        scale=dim**-0.5,
        block_size=size,
        block_lengths=lengths,
        global_blocks=global_blocks,
        chosen=(shuffled[..., :choices] + global_blocks).int().contiguous(),
    )


def in_bfloat16(call):
    call.input, call.key, call.value = (x.bfloat16() for x in (call.input, call.key, call.value))
    return call


@pytest.mark.parametrize("isa", _native.INSTRUCTION_SETS)
@settings(max_examples=40)
@given(data=st.data())
def test_any_blocks(isa, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    blocks = data.draw(st.integers(1, 5))
    call = sparse_call(
        batch=data.draw(st.integers(1, 2)),
        heads=data.draw(st.integers(1, 3)),
        blocks=blocks,
        size=data.draw(st.sampled_from([1, 5, 63, 64, 65, 130])),
        dim=data.draw(st.sampled_from([1, 7, 48, 128, 300])),
        global_blocks=data.draw(st.integers(0, blocks)),
        choices=data.draw(st.integers(1, 4)),
    )
    assert error(attend_blocks(isa, call), exact_attention(call)) < 2e-5
    assert error(attend_blocks(isa, in_bfloat16(call)), exact_attention(call)) < 8e-3


@pytest.mark.parametrize(
    "sizes",
    [
        {"size": 1100, "blocks": 3, "dim": 16, "heads": 1, "choices": 1},
        {"size": 2, "blocks": 40, "dim": 16, "heads": 5},
    ],
    ids=["a block longer than a span of queries", "heads that are packed in several groups"],
)
def test_work_that_is_done_in_parts(sizes):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    call = sparse_call(**sizes)
    assert error(attend_blocks(_native.INSTRUCTION_SETS[0], call), exact_attention(call)) < 2e-5


def test_the_platform_chooses_it_and_multiplies_bfloat16_in_pairs_if_it_can(monkeypatch):
    monkeypatch.setattr(_native, "attend_blocks", Mock(wraps=_native.attend_blocks))
    call, selector = in_bfloat16(sparse_call()), open_platform("cpu")
    assert selector.choose(fused_problem(call), None).kernel.name == "cpu.block_sparse_attention"
    assert error(selector.apply(call), exact_attention(call)) < 8e-3
    assert _native.attend_blocks.call_args.args[-1] == _native.ATTENDS_BFLOAT16


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_lengths": int32(4, 0, 4)}, "block_lengths has a value that is out of range"),
        ({"block_lengths": int32(4, 5, 4)}, "block_lengths has a value that is out of range"),
        ({"block_lengths": int32(1, 1, 1, 1, 1)}, "whole number of blocks"),
        ({"chosen": int32(1, 3).view(1, 1, 2, 1)}, "chosen has a value that is out of range"),
        ({"chosen": int32(0, 2).view(1, 1, 2, 1)}, "chosen has a value that is out of range"),
        ({"chosen": int32(1).view(1, 1, 1, 1)}, "chosen has a shape"),
        ({"chosen": None}, "blocks that are not global"),
        ({"global_blocks": 4}, "global_blocks is out of range"),
        (dict.fromkeys(("key", "value"), torch.zeros(1, 8, 1, 8)), "the query's shape"),
    ],
)
def test_buffers_are_checked(changes, message):
    good = {name: torch.zeros(1, 12, 1, 8) for name in ("output", "query", "key", "value")}
    good |= {"block_lengths": int32(4, 4, 4), "chosen": int32(2, 1).view(1, 1, 2, 1)}
    arguments = {"isa": "portable", "threads": 1, "global_blocks": 1} | good | changes
    capsules = {k: to_dlpack(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
    with pytest.raises(ValueError, match=message):
        _native.attend_blocks(**capsules)
