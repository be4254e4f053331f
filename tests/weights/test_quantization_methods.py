"""Each method's matrix is close to the float one, and int4's is closer than llama.cpp's."""

import gguf
import pytest
import torch

from omni_core.api import InputError, Int8Format
from omni_core.bench.accuracy import plain_q4_0
from omni_core.weights.quantized import methods
from omni_core.weights.quantized.methods import quantize
from support import error

BOUNDS = {"int8": 0.009, "fp8": 0.028, "int4": 0.083}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", BOUNDS)
def test_a_matrix_keeps_its_values_however_it_is_cut_or_strided(method, dtype, monkeypatch):
    matrix = (torch.randn(192, 50) * torch.logspace(-3, 1, 50)).T.to(dtype)
    matrix[7] = 0
    before = matrix.clone()
    with torch.autocast("cpu"):
        weight = quantize(matrix, method)
    values = weight.dequantize()
    assert torch.equal(matrix, before)
    assert not values[7].any()
    norms = matrix.float().norm(dim=1, keepdim=True).clamp(min=1e-9)
    assert 0 < error(values / norms, matrix / norms) < BOUNDS[method]

    monkeypatch.setattr(methods, "_HOST_PIECE", 3 * 192)
    assert error(quantize(matrix.contiguous(), method).dequantize(), values) < 1e-3
    assert quantize(matrix.to("meta"), method).nbytes == weight.nbytes


@pytest.mark.parametrize(("inputs", "rotation"), [(512, 64), (96, 16), (20, 4), (6, 1)])
def test_int8_rotates_as_many_inputs_as_the_width_allows(inputs, rotation):
    assert quantize(torch.randn(3, inputs), "int8").format == Int8Format(rotation)


def test_the_rotation_keeps_one_large_channel_from_coarsening_the_rest():
    matrix = torch.randn(16, 256)
    matrix[:, 5] = 100
    step = 100 / 127  # Without the rotation, the error would be this over the root of 12.
    assert (quantize(matrix, "int8").dequantize() - matrix).std() < step / 12


@pytest.mark.parametrize("power", [1, 3])
def test_no_group_of_int4_is_worse_than_llama_cpps(power):
    matrix = torch.randn(64, 256) ** power * 0.02
    blocks = quantize(matrix, "int4").tensors["blocks"].numpy()
    ours = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0))
    ours, theirs = (
        (values - matrix).view(-1, 32).square().sum(dim=1)
        for values in (ours, plain_q4_0(matrix).dequantize())
    )
    assert (ours <= theirs * (1 + 1e-5)).all()
    assert ours.sum() < 0.96 * theirs.sum()


@pytest.mark.parametrize(
    ("method", "value"),
    [("int8", torch.nan), ("fp8", torch.inf), ("int4", torch.nan), ("int4", 1e6)],
)
def test_a_weight_that_no_scale_can_hold_is_refused(method, value):
    matrix = torch.randn(4, 64)
    matrix[2, 3] = value
    with pytest.raises(InputError, match="cannot be quantized"):
        quantize(matrix, method)
