"""What conformance does not reach in the quantized products: on the interpreter, and on a GPU."""

import pytest
import torch

from omni_core.api import Fp8Format, GgufFormat, Int8Format, Linear, QuantizedWeight
from omni_core.testing.linear_cases import random_weight
from omni_triton import linear_kernels
from support import error

GPU = pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.rocm])
pytestmark = pytest.mark.parametrize("device", ["cpu", GPU])


def multiply(name, x, weight, device):
    kernels = {kernel.name: kernel for kernel in linear_kernels((), (), stages=lambda: 1)}
    call = Linear(input=x.to(device), weight=weight.to(device))
    return kernels[f"triton.{name}_linear"].load()(call).cpu()


@pytest.mark.parametrize(("rotation", "inputs"), [(1, 203), (4, 100), (16, 80), (64, 8960)])
def test_int8_takes_rows_of_any_width(rotation, inputs, device):
    x, weight = torch.randn(3, inputs).bfloat16(), random_weight(Int8Format(rotation), 5, inputs)
    assert error(multiply("int8", x, weight, device), weight.multiply(x.float())) < 0.02


def test_an_int8_row_does_not_depend_on_its_neighbours(device):
    x, weight = torch.randn(20, 256).bfloat16(), random_weight(Int8Format(), 8, 256)
    x[1], x[2, 7] = 0, torch.nan
    output = multiply("int8", x, weight, device)
    assert torch.equal(output[:1], multiply("int8", x[:1], weight, device))
    assert not output[1].any()
    assert output[2].isnan().all()
    assert output[3:].isfinite().all()


def test_every_fp8_code_is_widened_exactly(device):
    codes = torch.zeros(256, 32, dtype=torch.uint8)
    codes[:, 0] = torch.arange(256)
    tensors = {"values": codes.view(torch.float8_e4m3fn), "scale": torch.ones(256)}
    weight = QuantizedWeight(Fp8Format(), (256, 32), tensors)
    output = multiply("weight_only", torch.eye(1, 32).bfloat16(), weight, device)
    expected = tensors["values"][:, 0].bfloat16()
    torch.testing.assert_close(output[0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("weight_format", [GgufFormat("Q4_0"), Fp8Format(group=40)], ids=str)
def test_weight_only_takes_ragged_tiles_and_pieces(weight_format, rows, device, monkeypatch):
    monkeypatch.setattr("omni_triton.weight_only._PIECE", 288 * 9)
    x, weight = torch.randn(rows, 288).half(), random_weight(weight_format, 21, 288)
    assert error(multiply("weight_only", x, weight, device), weight.multiply(x.float())) < 1e-3
