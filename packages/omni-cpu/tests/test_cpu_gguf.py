"""The product with GGUF weights, and their repacking. `ci/sanitize` runs these."""

import gc
from dataclasses import replace

import gguf
import pytest
import torch
from torch.utils.dlpack import to_dlpack

from omni_core.api import GgufFormat, InputNorm, Int8Format, Linear, Projection, QuantizedWeight
from omni_core.kernels.platforms import start_backend
from omni_core.testing import kernels as conformance
from omni_core.testing.linear_cases import random_weight
from omni_core.testing.subject import Subject
from omni_cpu import BACKEND, _native, huge_pages, recording
from omni_cpu.gguf_weights import interleave
from omni_cpu.kernels.decoding import linear

TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
BEST = _native.INTEGER_INSTRUCTION_SETS[0]
every_isa = pytest.mark.parametrize("isa", _native.INTEGER_INSTRUCTION_SETS)
every_type = pytest.mark.parametrize("name", TYPES)


def weight_of(name, outputs=45, inputs=512):
    return random_weight(GgufFormat(name), outputs, inputs)


def makers_values(weight):
    kind = gguf.GGMLQuantizationType[weight.format.type_name]
    return torch.from_numpy(gguf.dequantize(weight.tensors["blocks"].numpy(), kind))


@pytest.mark.parametrize("isa", _native.INSTRUCTION_SETS)
def test_against_float64(isa, monkeypatch):
    monkeypatch.setenv("OMNI_CPU_ISA", isa)
    subject = Subject(BACKEND, start_backend(BACKEND))
    assert subject.selector.architecture == isa
    conformance.check("linear", "cpu.gguf_linear", subject)


@every_type
def test_a_repacked_matrix_has_exactly_the_values_that_ggufs_package_gives(name):
    stored = weight_of(name)
    repacked, expected = interleave(stored), makers_values(stored)
    assert repacked.format.name == stored.format.name
    assert torch.equal(repacked.dequantize(), expected)
    for rows in (slice(30, 35), slice(0, 0), torch.tensor([44, 0, 44], dtype=torch.int32)):
        assert torch.equal(repacked.dequantize(rows), expected[rows])
    whole_panels = weight_of(name, outputs=64)
    assert interleave(whole_panels).nbytes <= 1.03 * whole_panels.nbytes


@pytest.mark.parametrize("row", [-1, 45])
def test_a_row_outside_the_matrix_is_refused(row):
    with pytest.raises(IndexError, match=f"row {row} is outside"):
        interleave(weight_of("Q4_0")).dequantize(torch.tensor([row]))


@every_isa
@every_type
def test_inputs_that_need_no_rounding_give_the_exact_product(isa, name):
    # One value in each pair is zero, and each group has a 127.
    x = torch.randint(-127, 128, (3, 256, 2)).float()
    x[:, ::16] = 127
    x = (x * torch.eye(2)[torch.randint(0, 2, (3, 256))]).flatten(1)
    weight = weight_of(name)
    output = linear(isa, Linear(input=x, weight=interleave(weight)))
    expected = x.double() @ makers_values(weight).double().T
    torch.testing.assert_close(output.double(), expected, atol=1e-3, rtol=0)


@every_isa
@every_type
def test_the_largest_codes_and_inputs_do_not_saturate(isa, name):
    weight = weight_of(name)
    blocks = weight.tensors["blocks"].view(-1, weight.format.block_sizes()[1])
    codes = slice(0, 192) if name == "Q6_K" else slice(4 if name[-1] in "1K" else 2, None)
    blocks[:, codes] = 0x7F if name == "Q8_0" else 0xFF
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 512)
    output = linear(isa, Linear(input=x, weight=weight))
    torch.testing.assert_close(output, x @ makers_values(weight).T, rtol=0.01, atol=0.01)


@every_isa
def test_every_float16_scale_is_read_exactly(isa):
    scales = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    blocks = torch.ones(len(scales), 34, dtype=torch.uint8)
    blocks[:, :2] = scales[:, None].view(torch.uint8)
    weight = interleave(QuantizedWeight(GgufFormat("Q8_0"), (len(scales), 32), {"blocks": blocks}))
    output = linear(isa, Linear(input=torch.eye(32)[:1], weight=weight))[0]
    torch.testing.assert_close(output, scales.float(), rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(
        weight.dequantize()[:, 0], scales.float(), rtol=0, atol=0, equal_nan=True
    )


def fused_call(x, gate, up):
    norm = InputNorm(epsilon=1e-5, scale=torch.linspace(0.5, 2, x.shape[1])[None])
    return Linear(input=x, weight=gate, stacked=[Projection(up)], norm=norm, activation="swiglu")


@every_isa
@every_type
def test_a_row_is_rounded_alike_alone_in_any_batch_and_however_the_weight_is_held(isa, name):
    x, stored = torch.randn(70, 512), (weight_of(name), weight_of("Q4_0"))
    repacked = [interleave(weight) for weight in stored]
    alone = torch.cat([linear(isa, fused_call(row[None], *repacked)) for row in x])
    for rows in (2, 9, 70):
        assert torch.equal(linear(isa, fused_call(x[:rows], *repacked)), alone[:rows])
    assert torch.equal(linear(isa, fused_call(x, stored[0], repacked[1])), alone)


def test_rows_that_take_several_passes_keep_their_own_sample_and_residual():
    x, weight = torch.randn(150, 8192), interleave(weight_of("Q4_0", 33, 8192))
    scale, gate, residual = torch.randn(3, 8192), torch.randn(3, 33), torch.randn(150, 33)

    def product(rows, samples):
        norm = InputNorm(epsilon=1e-5, centered=True, scale=scale[samples])
        fused = {"norm": norm, "gate": gate[samples], "residual": residual[rows]}
        return linear(BEST, Linear(input=x[rows], weight=weight, **fused))

    apart = [product(slice(50 * i, 50 * i + 50), slice(i, i + 1)) for i in range(3)]
    assert torch.equal(product(slice(None), slice(None)), torch.cat(apart))


@every_isa
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_nan_or_an_infinity_spoils_its_whole_row_and_no_other(isa, name, bad):
    x = torch.randn(4, 512)
    x[0], x[1], x[2, 301] = 0, x[1] * 1e-40, bad
    output = linear(isa, Linear(input=x, weight=weight_of(name)))
    assert output[:2].abs().max() < 1e-35
    assert not output[2].isfinite().any()
    assert output[3].isfinite().all()


def test_a_tape_replays_a_fused_product_and_keeps_its_weights_alive():
    x, stored = torch.randn(2, 512), [weight_of("Q8_0"), weight_of("Q5_0")]
    call = fused_call(x, *map(interleave, stored))
    replay, output = recording.capture(lambda call=call: linear(BEST, call))
    del call
    gc.collect()
    x.normal_()
    replay()
    assert torch.equal(output, linear(BEST, fused_call(x, *stored)))


def test_a_plain_weight_among_gguf_ones_is_multiplied_apart():
    selector = start_backend(BACKEND)
    x, plain = torch.randn(2, 512), torch.randn(8, 512)
    output = selector.apply(Linear(input=x, weight=weight_of("Q4_0"), stacked=[Projection(plain)]))
    assert {route.kernel for route in selector.direct_routes} == {"cpu.gguf_linear", "cpu.linear"}
    torch.testing.assert_close(output[:, 45:], x @ plain.T, atol=1e-4, rtol=0)


def test_an_input_with_no_rows_is_left_to_torch():
    selector = start_backend(BACKEND)
    for weight in (weight_of("Q4_0"), torch.randn(45, 512)):
        assert selector.apply(Linear(input=torch.empty(0, 512), weight=weight)).shape == (0, 45)
    assert {route.kernel for route in selector.direct_routes} == {"reference"}


def test_other_formats_are_not_repacked():
    blocks = torch.zeros(1, 110, dtype=torch.uint8)
    rare = QuantizedWeight(GgufFormat("Q3_K"), (1, 256), {"blocks": blocks})
    for weight in (rare, random_weight(Int8Format(), 4, 256)):
        assert interleave(weight) is weight


@pytest.mark.parametrize("repack", [interleave, lambda weight: weight])
@pytest.mark.parametrize("shape", [(77, 512), (45, 1024), (45, 500)])
def test_a_weight_that_is_smaller_than_it_claims_is_refused(repack, shape):
    weight = replace(repack(weight_of("Q4_0")), shape=shape)
    with pytest.raises(ValueError, match=r"does not match|whole blocks"):
        linear(BEST, Linear(input=torch.randn(1, shape[1]), weight=weight))


def test_tensors_that_share_a_slab_are_apart_and_it_is_freed_with_the_last(monkeypatch):
    monkeypatch.setattr(huge_pages, "_last_slab", None)
    first, second = huge_pages.empty_bytes((3, 5)).fill_(1), huge_pages.empty_bytes((7,)).fill_(2)
    assert second.data_ptr() - first.data_ptr() == 64
    assert first.untyped_storage().nbytes() == first.sum() == 15
    del first
    assert huge_pages._last_slab() is not None
    del second
    assert huge_pages._last_slab() is None


@pytest.mark.parametrize("isa", _native.INSTRUCTION_SETS)
def test_the_streaming_read_stays_inside_its_memory(isa):
    memory = torch.ones(2**21 + 77, dtype=torch.uint8)
    _native.read_memory(isa, 2, to_dlpack(memory[1:]))  # The sanitizers are what check this.
    with pytest.raises(ValueError, match="must be dense"):
        _native.read_memory(isa, 2, to_dlpack(memory[::2]))
