"""Each slice of a call, computed by itself, is that part of the whole call's output."""

import pytest
import torch

from omni_core.api import (
    BlockSparseAttention,
    Convolution,
    GroupNorm,
    GroupNormSilu,
    InputNorm,
    Linear,
    Projection,
    RmsNorm,
    RmsNormalization,
    Rope,
    ScaledResidual,
    SwiGlu,
    VaeDecode,
)
from omni_core.kernels import reference, slices
from omni_core.kernels.attention import AttentionRequest
from support import error, oracle
from support.planted import attention_kernel

randn = torch.randn


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(slices, "MIN_ELEMENTS", 16)


def group_norm(*shape):
    return GroupNorm(groups=2, epsilon=1e-5, weight=randn(shape), bias=randn(shape))


def image(filter_size=3, **fields):
    weight = randn(6, 4, filter_size, filter_size)
    call = Convolution(input=randn(3, 4, 37, 5) + 2, weight=weight, bias=randn(6), **fields)
    call.residual = randn(3, 6, call.shape.out_height, call.shape.out_width)
    return call


def rope(table_batch):
    cos, sin = randn(2, table_batch, 7, 4)
    return Rope(input=randn(3, 7, 2, 6), cos=cos, sin=sin, epsilon=1e-5, weight=randn(6))


def block_sparse():
    query, key, value = randn(3, 2, 20, 3, 2)
    return BlockSparseAttention(
        input=query,
        key=key,
        value=value,
        scale=0.5,
        block_size=4,
        block_lengths=torch.tensor([4, 1, 3, 4, 2], dtype=torch.int32),
        global_blocks=1,
        chosen=torch.rand(2, 3, 4, 4).argsort(-1)[..., :2].int() + 1,
    )


CALLS = {
    "block-sparse attention": block_sparse,
    "rms norm": lambda: RmsNormalization(
        input=randn(3, 5, 2, 8), epsilon=1e-5, weight=randn(8), dtype=torch.float32
    ),
    "swiglu": lambda: SwiGlu(input=randn(7, 5), gate=randn(7, 5)),
    "scaled residual": lambda: ScaledResidual(
        input=randn(2, 7, 5),
        scale=randn(2, 1, 5).expand(2, 7, 5),
        residual=randn(2, 7, 5),
        dtype=torch.float32,
    ),
    "rope": lambda: rope(1),
    "rope by sample": lambda: rope(3),
    "group norm": lambda: GroupNormSilu(
        input=randn(3, 4, 5, 5), norm=group_norm(4), dtype=torch.float32
    ),
    "group norm by sample": lambda: GroupNormSilu(
        input=randn(3, 4, 5, 5), norm=group_norm(3, 4), dtype=torch.float32
    ),
    "linear": lambda: Linear(
        input=randn(30, 4),
        weight=randn(5, 4),
        stacked=[Projection(randn(5, 4))],
        activation="swiglu",
        norm=InputNorm(epsilon=1e-5, scale=randn(3, 4), shift=randn(1, 4)),
        gate=randn(2, 5),
        residual=randn(30, 5),
    ),
    "convolution": lambda: image(padding=(1, 1, 1, 1), norm=group_norm(4), silu=True),
    "by sample": lambda: image(norm=group_norm(3, 4), sample_bias=randn(3, 6)),
    "strided": lambda: image(padding=(0, 1, 0, 1), stride=2, sample_bias=randn(1, 6)),
    "upsampling": lambda: image(padding=(1, 1, 1, 1), upsample=True),
    "widely padded": lambda: image(1, padding=(2, 2, 12, 12)),
    "video": lambda: Convolution(
        input=randn(2, 4, 3, 21, 3),
        history=randn(2, 4, 1, 21, 3),
        weight=randn(5, 4, 3, 3, 3),
        padding=(1, 1, 1, 1),
        norm=RmsNorm(epsilon=1e-5, weight=randn(4)),
    ),
    "vae": lambda: VaeDecode(vae=None, latents=randn(3, 2, 4, 4), stock=lambda z: z.flip(2)),
}


def assert_slices_make(whole, call, operator):
    slicing, covered = slices.slicing_of(call), torch.zeros_like(whole, dtype=torch.bool)
    for index in slicing.every_slice():
        part = reference.JUDGES[operator](slicing.part(index))
        assert part.shape == whole[index].shape != whole.shape
        assert error(part, whole[index]) < 1e-5
        covered[index] = True
    assert covered.all()


@pytest.mark.parametrize("name", CALLS)
def test_slices_make_the_whole_output(name):
    call = CALLS[name]()
    assert_slices_make(reference.JUDGES[call.operator](call), call, call.operator)


@pytest.mark.parametrize("segments", [False, True])
@pytest.mark.parametrize("masking", ["none", "causal", "spans", "padding", "mask"])
def test_slices_make_the_whole_of_attention(masking, segments):
    query, (key, value) = randn(3, 21, 4, 4), randn(2, 3, 25, 2, 4)
    options = {
        "none": {"causal": False},
        "causal": {"causal": True},
        "spans": {"spans": [[(2, 9)], [], [(11, 25)]]},
        "padding": {"padding": torch.arange(25) < torch.tensor([[25], [3], [12]])},
        "mask": {"mask": randn(1, 4, 21, 25)},
    }[masking]
    names = ("causal", "spans", "padding", "mask")
    whole = oracle.attention(query, key, value, *map(options.get, names)).float()
    if masking == "padding":
        key[1, 3:] = value[2, 12:] = torch.nan
    kernel = attention_kernel(None, segments=segments)
    call = AttentionRequest(query, key, value, **options).prepare(kernel)
    assert_slices_make(whole, call, "attention")
