"""A slice of a quantized matrix has exactly the values of that part of the whole."""

import pytest
import torch

from omni_core.api import Fp8Format, GgufFormat, Int8Format, Nvfp4Format
from omni_core.testing.linear_cases import random_weight
from omni_core.weights.quantized.slicing import input_multiple, slice_inputs, slice_outputs

FORMATS = [Int8Format(), Fp8Format(), Fp8Format(group=100), Nvfp4Format(), GgufFormat("Q4_K")]


@pytest.mark.parametrize("weight_format", FORMATS, ids=lambda each: each.name)
def test_slices_keep_their_values_and_nothing_else(weight_format):
    weight = random_weight(weight_format, 8, 512)
    whole, cut = weight.dequantize(), input_multiple(weight_format)
    assert torch.equal(slice_outputs(weight, range(2, 5)).dequantize(), whole[2:5])
    for inputs in (range(cut), range(cut, 512)):
        part = slice_inputs(weight, inputs)
        assert torch.equal(part.dequantize(), whole[:, inputs.start : inputs.stop])
        assert sum(each.untyped_storage().nbytes() for each in part.tensors.values()) == part.nbytes


def test_a_block_is_never_parted():
    with pytest.raises(ValueError, match="cannot be cut at input 50"):
        slice_inputs(random_weight(Fp8Format(group=100), 8, 512), range(50, 512))
