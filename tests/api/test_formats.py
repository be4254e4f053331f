"""Each weight format dequantizes to the values that its makers' own code gives."""

import gguf
import pytest
import torch

from omni_core.api import GgufFormat, InputError, Int8Format
from omni_core.testing.linear_cases import FORMATS, random_weight


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q5_0"])
def test_gguf_blocks_dequantize_exactly_as_the_gguf_package_does(name):
    weight = random_weight(GgufFormat(name), 7, 512)
    expected = gguf.dequantize(weight.tensors["blocks"].numpy(), gguf.GGMLQuantizationType[name])
    assert torch.equal(weight.dequantize(), torch.from_numpy(expected))


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_some_rows_are_those_of_the_whole_matrix(weight_format):
    weight = random_weight(weight_format, 9, 256)
    whole = weight.dequantize()
    assert 0.02 < whole.std() < 0.12
    torch.testing.assert_close(weight.dequantize(slice(2, 5)), whole[2:5])
    torch.testing.assert_close(weight.dequantize(torch.tensor([8, 0, 8])), whole[[8, 0, 8]])
    stored = {name: (tensor.dtype, tensor.shape) for name, tensor in weight.tensors.items()}
    assert stored == weight_format.layout(9, 256)


def test_the_reference_product_expands_a_large_matrix_in_pieces(monkeypatch):
    weight = random_weight(GgufFormat("Q8_0"), 2500, 1024)
    x, bias = torch.randn(2, 3, 1024), torch.randn(2500)
    expected = x @ weight.dequantize().T + bias
    pieces = []
    dequantize = GgufFormat.dequantize

    def record(*arguments):
        pieces.append(dequantize(*arguments))
        return pieces[-1]

    monkeypatch.setattr(GgufFormat, "dequantize", record)
    torch.testing.assert_close(weight.multiply(x, bias), expected, atol=1e-4, rtol=1e-4)
    assert [len(piece) for piece in pieces] == [1024, 1024, 452]


@pytest.mark.parametrize("rotation", [4, 64, 256])
def test_the_int8_rotation_spreads_one_channel_evenly_and_undoes_itself(rotation):
    rotate = Int8Format(rotation).rotate
    matrix = rotate(torch.eye(rotation))
    assert torch.equal(matrix.abs(), torch.full_like(matrix, rotation**-0.5))
    assert torch.equal(rotate(matrix), torch.eye(rotation))


def test_a_row_that_is_not_whole_blocks_is_refused():
    with pytest.raises(InputError, match="groups of 256, so it cannot have 576"):
        GgufFormat("Q4_K").layout(8, 576)
