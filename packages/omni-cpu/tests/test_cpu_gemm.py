"""Each instruction set's linear layers of any number of rows. `ci/sanitize` runs these."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from omni_core.api import (
    Fp8Format,
    InputNorm,
    Int8Format,
    Linear,
    Nvfp4Format,
    Projection,
    QuantizedWeight,
)
from omni_core.kernels import linear as reference
from omni_core.kernels.platforms import start_backend
from omni_core.testing.linear_cases import random_weight
from omni_cpu import BACKEND, _native, recording, torch_products
from omni_cpu.kernels.gemm import gemm, int8_gemm, torch_gemm

BUILDS = _native.INTEGER_INSTRUCTION_SETS
every_build = pytest.mark.parametrize("build", BUILDS)
FLOAT_STORAGES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "fp8": Fp8Format(),
    "fp8 in groups": Fp8Format(group=32),
    "fp8 in odd groups": Fp8Format(group=7),
    "nvfp4": Nvfp4Format(),
    "nvfp4 divided": Nvfp4Format(divides=True),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(storage, outputs, inputs, dtype=torch.float32):
    bias = torch.randn(outputs).to(dtype)
    if isinstance(storage, torch.dtype):
        return Projection((0.05 * torch.randn(outputs, inputs)).to(storage), bias)
    weight = random_weight(storage, outputs, inputs)
    if getattr(storage, "divides", False):
        weight.tensors["scale"].reciprocal_()
    return Projection(weight, bias)


def fused_call(storage, rows, inputs, outputs, activation=None, dtype=torch.float32):
    """Returns a call with every kind of fused work, whose input and residual are strided views."""
    samples = 2 - rows % 2
    second = outputs if activation == "swiglu" else 19
    width = outputs if activation == "swiglu" else outputs + second
    weight, bias = layer(storage, outputs, inputs, dtype)
    return Linear(
        input=(1 + torch.randn(rows, inputs + 3)).to(dtype)[:, :inputs],
        weight=weight,
        bias=bias,
        stacked=[layer(storage, second, inputs, dtype)],
        norm=InputNorm(
            epsilon=1e-6,
            centered=activation != "swiglu",
            scale=torch.randn(samples, inputs),
            shift=torch.randn(1, inputs).to(dtype),
        ),
        activation=activation,
        gate=torch.randn(samples, width).to(dtype),
        residual=torch.randn(rows, width + 5).to(dtype)[:, :width],
    )


def in_float64(call):
    def wide(x):
        if isinstance(x, QuantizedWeight):
            x = x.dequantize()
        return None if x is None else x.double()

    first, *stacked = (Projection(*map(wide, layer)) for layer in call.projections)
    wide_call = replace(call, input=wide(call.input), weight=first.weight, bias=first.bias)
    return reference.linear(replace(wide_call, stacked=stacked))


def worst_row_error(output, call):
    exact = in_float64(call)
    return float(((output - exact).norm(dim=1) / exact.norm(dim=1)).max())


@every_build
@pytest.mark.parametrize("storage", FLOAT_STORAGES.values(), ids=FLOAT_STORAGES)
def test_float_products_add_only_float32_rounding(build, storage):
    odd = 0 if isinstance(storage, Nvfp4Format) else 5
    for rows, activation in [(1, "gelu"), (6, "swiglu"), (13, "gelu_tanh"), (50, "silu")]:
        call = fused_call(storage, rows, 528 + odd, 53, activation)
        assert worst_row_error(gemm(build, call), call) < 3e-6


@every_build
@pytest.mark.parametrize("shape", [(530, 40, 801), (270, 4200, 13), (130, 32768, 1), (40, 1, 1)])
def test_sizes_that_take_several_blocks_and_passes(build, shape):
    call = fused_call(torch.float32, *shape, activation="swiglu")
    assert (gemm(build, call) - in_float64(call)).norm() < 1e-5 * in_float64(call).norm()


@every_build
def test_every_fp8_code_is_read_exactly(build):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    weight = QuantizedWeight(Fp8Format(), (256, 1), {"values": codes, "scale": torch.ones(256)})
    output = gemm(build, Linear(input=torch.ones(1, 1), weight=weight))
    torch.testing.assert_close(output, codes.float().T, rtol=0, atol=0, equal_nan=True)


@every_build
@pytest.mark.parametrize("rotation", Int8Format.ROTATIONS)
def test_int8_adds_only_the_rounding_of_eight_bits(build, rotation):
    for rows in (3, 40):
        call = fused_call(Int8Format(rotation), rows, rotation * (1100 // rotation + 1), 200)
        call.norm.scale = call.norm.scale.sign()  # The input then has no outliers.
        assert worst_row_error(gemm(build, call), call) < 0.011  # Seven bits would give 0.016.


@every_build
@pytest.mark.parametrize("rows", [2, 34])
def test_int8_sums_never_saturate(build, rows):
    width = _native.MAX_GEMM_INPUTS
    values = torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, width)
    weight = QuantizedWeight(Int8Format(1), (2, width), {"values": values, "scale": torch.ones(2)})
    x = torch.tensor([[127.0], [-127.0]]).repeat(rows // 2, width)
    expected = (x.double() @ values.double().T).float()
    assert torch.equal(gemm(build, Linear(input=x, weight=weight)), expected)


@every_build
def test_every_pair_of_int8_weights_is_summed_exactly(build):
    pairs = torch.cartesian_prod(*[torch.arange(-128, 128, dtype=torch.int8)] * 2)
    values = pairs.view(2048, 64)
    tensors = {"values": values, "scale": torch.ones(2048)}
    x = 127 * torch.randn(20, 64).sign()
    x[0] = 127
    call = Linear(input=x, weight=QuantizedWeight(Int8Format(1), (2048, 64), tensors))
    assert torch.equal(gemm(build, call), x @ values.float().T)


@every_build
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_an_int8_row_has_the_same_bits_in_any_batch(build, activation):
    call = fused_call(Int8Format(4), 301, 1092, 101, activation)

    def run(rows):
        return gemm(build, replace(call, input=call.input[rows], residual=call.residual[rows]))

    whole = run(slice(None))
    for count in (*range(1, 18), 33):
        assert torch.equal(run(slice(count, 2 * count)), whole[count : 2 * count])


def exact_product(input, weight):
    return input.int() @ weight.int().T


def test_a_layer_of_one_input_is_right_with_amx():
    call = Linear(input=torch.randn(40, 1), weight=random_weight(Int8Format(1), 5, 1))
    assert torch.equal(int8_gemm(BUILDS[0], True, call), gemm(BUILDS[0], call))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ["gelu_tanh", "swiglu"])
def test_the_path_for_amx_gives_the_same_bits(dtype, activation, monkeypatch):
    """VNNI stands in for AMX. Without it torch's int8 product may saturate, so int32's does."""
    has_vnni = "avx512_vnni" in BUILDS
    product = Mock(wraps=torch_products.int8_product if has_vnni else exact_product)
    monkeypatch.setattr(torch_products, "int8_product", product)
    call = fused_call(Int8Format(64), 70, 320, 100, activation, dtype)
    assert torch.equal(int8_gemm(BUILDS[0], True, call), gemm(BUILDS[0], call))
    assert product.call_count == 2


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 3e-6), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_the_work_around_torchs_product_is_right_under_autocast_too(dtype, limit, activation):
    call = fused_call(dtype, 38, 203, 601, activation, dtype)
    with torch.autocast("cpu"):
        output = torch_gemm(BUILDS[0], call)
    assert output.dtype is dtype
    assert worst_row_error(output, call) < limit


@every_build
@pytest.mark.parametrize("storage", [Int8Format(64), Int8Format(1), torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(build, storage, dtype):
    weight, bias = layer(storage, 21, 128, dtype)
    for rows in (5, 40):
        x = torch.randn(rows, 128).to(dtype)
        x[3] = 0
        clean = gemm(build, Linear(input=x, weight=weight, bias=bias))
        x[0, 5], x[1, 127], x[2, 64] = torch.nan, torch.inf, -torch.inf
        output = gemm(build, Linear(input=x, weight=weight, bias=bias))
        assert not output[:3].isfinite().any()
        assert torch.equal(output[3:], clean[3:])
        assert torch.equal(output[3], bias)


@every_build
@pytest.mark.parametrize("storage", [torch.bfloat16, Int8Format(16)], ids=str)
def test_bfloat16_is_rounded_once_at_the_end(build, storage):
    for rows in (2, 40):
        call = fused_call(storage, rows, 208, 37, "silu", torch.bfloat16)
        wide = gemm(build, replace(call, input=call.input.float()))
        assert torch.equal(gemm(build, call), wide.bfloat16())


def test_a_write_to_the_weights_is_seen_by_the_next_call():
    call = Linear(input=torch.randn(40, 64), weight=torch.randn(24, 64))
    before = gemm(BUILDS[0], call)
    call.weight.numpy()[:] *= 2
    assert torch.equal(gemm(BUILDS[0], call), 2 * before)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_tape_replays_int8_on_new_inputs_even_with_amx(rows):
    call = fused_call(Int8Format(64), rows, 128, 40, "swiglu")
    replay, output = recording.capture(lambda: int8_gemm(BUILDS[0], True, call))
    call.input.normal_()
    replay()
    assert torch.equal(output, gemm(BUILDS[0], call))


@pytest.mark.skipif("avx2" not in BUILDS, reason="the portable build leaves floats to torch")
@pytest.mark.parametrize(
    ("dtype", "storage", "rows", "ordinarily", "if_torch_is_tuned"),
    [
        (torch.float32, torch.float32, 8, "cpu.linear", "cpu.linear"),
        (torch.float32, torch.float32, 64, "cpu.gemm", "cpu.torch_gemm"),
        (torch.float32, torch.bfloat16, 64, "cpu.gemm", "cpu.gemm"),
        (torch.bfloat16, torch.bfloat16, 1, "cpu.gemm", "cpu.gemm"),
        (torch.bfloat16, torch.bfloat16, 64, "cpu.gemm", "cpu.torch_gemm"),
        (torch.float32, Fp8Format(), 1, "cpu.gemm", "cpu.gemm"),
        (torch.float32, Int8Format(), 1, "cpu.int8_gemm", "cpu.int8_gemm"),
        (torch.bfloat16, Int8Format(), 64, "cpu.int8_gemm", "cpu.int8_gemm"),
    ],
    ids=str,
)
def test_which_kernel_runs(dtype, storage, rows, ordinarily, if_torch_is_tuned, monkeypatch):
    weight = layer(storage, 64, 64).weight
    call = Linear(input=torch.randn(rows, 64).to(dtype), weight=weight, activation="silu")
    for is_tuned, expected in [(False, ordinarily), (True, if_torch_is_tuned)]:
        for probe in ("is_mkl_on_intel", "has_bfloat16"):
            monkeypatch.setattr(torch_products, probe, Mock(return_value=is_tuned))
        selector = start_backend(BACKEND)
        assert worst_row_error(selector.apply(call), call) < 0.05
        assert [route.kernel for route in selector.direct_routes] == [expected]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"input": torch.randn(4, 32)}, "weight has a shape"),
        ({"bias": torch.randn(9)}, "bias has a shape"),
        ({"gate": torch.randn(3, 8)}, "rows that divide"),
        ({"residual": torch.randn(2, 8)}, "residual has a shape"),
        ({"residual": torch.randn(4, 8).half()}, "wrong element type"),
        ({"norm": InputNorm(epsilon=0, scale=torch.randn(1, 63))}, "scale has a shape"),
        ({"activation": "swiglu"}, "two layers"),
        ({"activation": "relu"}, "no option"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, problem):
    call = Linear(input=torch.randn(4, 64), weight=random_weight(Int8Format(16), 8, 64))
    with pytest.raises(ValueError, match=problem):
        gemm(BUILDS[0], replace(call, **change))


def test_an_output_that_overlaps_the_input_is_refused():
    x, weight = torch.randn(4, 8), to_dlpack(torch.randn(8, 8))
    options = ("none", 0.0, None, None, 1, "float32", 0, "none", None, None)
    with pytest.raises(ValueError, match="overlaps the output"):
        _native.gemm(BUILDS[0], 1, None, to_dlpack(x), to_dlpack(x), *options, weight, *[None] * 3)
