"""Which kernel runs, on a stand-in, and that the stand-in is like the real binding."""

import pytest
import torch

from omni_core.api import CacheLayout, Fp8Format, InputError, Int8Format
from omni_core.config.settings import resolve
from omni_npu import BACKEND
from support import vendors
from support.vendors import route, route_linear

SPANS = {"spans": [[(3, 20)], [(9, 12), (30, 38)]]}


@pytest.fixture
def selector():
    with vendors.standing_in(BACKEND, __file__) as selector:
        yield selector


@pytest.mark.parametrize("kernel", [None, "npu.fusion_attention"])
@pytest.mark.parametrize(
    "call",
    [
        {},
        {"queries": 2, "keys": 4, "causal": True},
        {"queries": 3, "keys": 2500, "causal": True},
        SPANS,
        {"queries": 25, "keys": 40, "mask": torch.ones(1, 1, 25, 40).bool(), **SPANS},
        {"mask": torch.arange(40 * 40).view(1, 1, 40, 40) % 47 > 41},
        {"padding": torch.arange(40) < torch.tensor([[7], [0]])},
    ],
)
def test_fusion_attention_takes_it(selector, kernel, call):
    assert route(selector, torch.float32, kernel=kernel, **call) == ("npu.fusion_attention", {})


def test_an_additive_mask_is_never_read_as_a_boolean_one(selector):
    mask = torch.tensor([0.0, 0.0, -1e4, -1e4]).view(1, 1, 1, 4)
    kernel, refusals = route(selector, torch.float32, 4, mask=mask)
    assert kernel == "reference"
    assert refusals["npu.fusion_attention"] == "it does not support additive_mask"


@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend910A", "Ascend910ProB", "Ascend910B"])
def test_the_first_generation_gets_float16_and_attention_in_chunks(chip):
    with vendors.standing_in(BACKEND, __file__, chip) as selector:
        assert resolve({}, selector.backend.defaults).dtype == "float16"
        assert "saturates" in selector.platform.check_dtype(torch.float16)
        with pytest.raises(InputError, match=f"{chip} cannot compute in bfloat16"):
            selector.platform.check_dtype(torch.bfloat16)
        kernel, refusals = route(selector, torch.float16)
    assert kernel == "npu.math"
    assert "does not have it" in refusals["npu.fusion_attention"]


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910B4-1", "Ascend910_9391"])
def test_later_generations_keep_bfloat16(chip):
    with vendors.standing_in(BACKEND, __file__, chip) as selector:
        assert resolve({}, selector.backend.defaults).dtype == "bfloat16"
        assert selector.platform.check_dtype(torch.bfloat16) is None


@pytest.mark.parametrize("wrong", [{"pre_tokens": 1}, {"attn_mask": None}, {"scale": None}])
def test_the_stand_in_rejects_what_the_real_schema_does(selector, wrong):
    import torch_npu

    with pytest.raises(RuntimeError, match="npu_fusion_attention"):
        torch_npu.npu_fusion_attention(*torch.randn(3, 1, 4, 1, 8), 1, "BSND", **wrong)


@pytest.mark.parametrize(
    ("chip", "call", "reason"),
    [
        ("Ascend910B3", {}, None),
        ("Ascend910B3", {"heads": (9, 3, 64)}, None),
        ("Ascend910B3", {"heads": (4, 2, 256)}, "the head size is 256"),
        ("Ascend910B3", {"window": 5}, "does not support window"),
        ("Ascend310P3", {}, "the Ascend310P3 does not have it"),
    ],
)
def test_paged_attention(chip, call, reason):
    with vendors.standing_in(BACKEND, __file__, chip) as selector:
        layout = CacheLayout(128, tokens_first=True)
        kernel, refusals = vendors.route_paged(selector, layout, **call)
    assert kernel == ("reference" if reason else "npu.paged_attention")
    assert reason is None or reason in refusals["npu.paged_attention"]


def test_quantized_products(selector):
    assert route_linear(selector, Int8Format()) == ("npu.int8_linear", {})
    refusal = {"npu.int8_linear": "it does not support fp8_weight"}
    assert route_linear(selector, Fp8Format()) == ("reference", refusal)


@pytest.mark.lane
def test_the_stand_in_has_the_wheels_schemas():
    library = vendors.wheel("torch-npu==2.14.0").read("torch_npu/lib/libtorch_npu.so")
    for schema in vendors.stand_in_of(__file__)["SCHEMAS"]:
        assert library.count(schema.encode() + b"\0"), schema
