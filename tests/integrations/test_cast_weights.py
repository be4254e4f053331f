"""Linear weights are cast to the autocast dtype once, and follow every change."""

import copy
import gc

import pytest
import torch
from diffusers.models.attention import FeedForward
from torch.profiler import profile

from omni_core import explain, optimize
from omni_core.api import Platform
from omni_core.integrations.cast_weights import cast_weight_bytes

X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0)).bfloat16()


def run(model, dtype=torch.bfloat16):
    with torch.autocast("cpu", dtype):
        return model(X.to(dtype))


def casts(model):
    with profile() as recorded:
        run(model)
    return sum(event.name == "aten::_to_copy" for event in recorded.events())


@pytest.fixture
def pair():
    stock = FeedForward(16).eval()
    fast = optimize(copy.deepcopy(stock))
    run(fast)
    return stock, fast


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_later_calls_cast_nothing(pair, mode):
    stock, fast = pair
    with mode():
        assert (casts(stock), casts(fast)) == (4, 0)
        assert torch.equal(run(fast), run(stock))
    assert {tensor.dtype for tensor in fast.state_dict().values()} == {torch.float32}
    assert "Weights cast for autocast" in explain(fast)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.bias.data[3:5].add_(1),
        lambda layer: layer.weight.detach().numpy().fill(1),
        lambda layer: setattr(layer.weight, "data", layer.weight * 2),
        lambda layer: layer.load_state_dict({k: v * 2 for k, v in layer.state_dict().items()}),
        lambda layer: layer.half().weight.mul_(2),
    ],
)
def test_a_changed_weight_is_cast_again(pair, change):
    stock, fast = pair
    before = run(stock)
    for model in pair:
        change(model.net[2])
    assert torch.equal(run(fast), run(stock))
    assert not torch.equal(run(stock), before)
    assert casts(fast) == 0


def test_another_autocast_dtype_is_honoured(pair):
    stock, fast = pair
    assert torch.equal(run(fast, torch.float16), run(stock, torch.float16))


def test_the_copies_go_with_the_model():
    gc.collect()
    before, model = cast_weight_bytes(), optimize(FeedForward(16))
    run(model)
    assert cast_weight_bytes() - before == sum(weight.nbytes for weight in model.parameters()) // 2
    del model
    gc.collect()
    assert cast_weight_bytes() == before


def test_nothing_is_kept_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(Platform, "memory", lambda self: (2**28, 2**31))
    model = optimize(FeedForward(16))
    assert [casts(model), casts(model)] == [4, 4]
    assert "memory is short" in explain(model)


def test_weights_that_cannot_be_watched_cost_no_more_than_stock():
    model = optimize(FeedForward(16).share_memory())
    run(model)
    assert casts(model) == 4


def test_autocasts_own_switch_turns_it_off():
    model = optimize(FeedForward(16))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        model(X)
    assert "cast once" not in explain(model)
