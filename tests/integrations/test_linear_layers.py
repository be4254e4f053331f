"""Every linear layer offers its product to the backend, and stays right wherever that runs."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from omni_core import explain, optimize
from omni_core.api import Int8Format
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.patch import Routing
from omni_core.integrations.routing import route_linears
from omni_core.testing.linear_cases import random_weight
from omni_core.weights.lora.edit import LoraEdit
from omni_core.weights.quantized.layers import QuantizedLinear
from support.planted import linear_kernel, planted


@pytest.fixture
def platform():
    with planted(linear_kernel()) as selector:
        yield selector.backend.name


@pytest.fixture
def pair(platform):
    stock = nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 8, bias=False))
    return stock, optimize(copy.deepcopy(stock), platform=platform)


@pytest.mark.parametrize("shape", [(16,), (5, 16), (2, 3, 4, 16)])
def test_a_kernel_runs_each_layer(pair, shape):
    stock, fast = pair
    x = torch.randn(shape)
    torch.testing.assert_close(fast(x), stock(x))
    assert kernel_calls(fast) == {"planted": 2}
    assert "linear\n    planted: 2 calls" in explain(fast)


def test_under_autocast_the_kernel_gets_cast_weights(pair):
    stock, fast = pair
    x = torch.randn(5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fast(x), stock(x))
    assert kernel_calls(fast) == {"planted": 2, "cast once": 2}


def test_gradients_are_torchs_and_do_not_keep_later_calls_from_the_kernel(pair):
    x = torch.randn(5, 16)
    with torch.enable_grad():
        for model in pair:
            model(x).sum().backward()
    stock, fast = pair
    assert torch.equal(fast[0].weight.grad, stock[0].weight.grad)
    fast(x)
    assert kernel_calls(fast) == {"reference": 2, "planted": 2}


def test_a_tracer_sees_the_product_and_does_not_keep_later_calls_from_the_kernel(pair):
    fast, x = pair[1], torch.randn(5, 16)
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 5 * (16 * 24 + 24 * 8)
    fast(x)
    assert kernel_calls(fast) == {"reference": 2, "planted": 2}


def test_unusual_inputs_are_left_to_torch(pair):
    fast = pair[1]
    assert fast(torch.empty(2, 0, 16)).shape == (2, 0, 8)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.ones(2, 15))
    with pytest.raises(RuntimeError, match="dtype"):
        fast(torch.ones(2, 16).bfloat16())
    assert "planted" not in kernel_calls(fast)


def test_without_a_kernel_the_bits_are_stock_and_selection_runs_once():
    stock, x = nn.Linear(16, 8), torch.randn(2, 5, 16)
    with planted() as selector:
        fast = optimize(copy.deepcopy(stock), platform=selector.backend.name)
        fast(x)
        selections = selector.choose.cache_info()
        assert torch.equal(fast(x), stock(x))
        assert selector.choose.cache_info() == selections
        assert kernel_calls(fast) == {"reference": 2}


def test_a_subclass_keeps_its_own_forward(platform):
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    stock, x = Doubled(16, 8), torch.randn(5, 16)
    assert torch.equal(optimize(copy.deepcopy(stock), platform=platform)(x), stock(x))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_quantized_layer_adds_its_unmerged_lora(platform, autocast):
    stock = QuantizedLinear(random_weight(Int8Format(), 8, 64), torch.randn(8), torch.float32)
    stock.lora = LoraEdit(down=torch.randn(2, 64), up=torch.randn(8, 2), dense=None)
    fast, x = copy.deepcopy(stock), torch.randn(2, 5, 64)
    route_linears(fast, Routing(platform))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(fast(x), stock(x))
        assert fast(x[:0]).shape == (0, 5, 8)
    assert kernel_calls(fast) == {"planted": 1, "not routed": 1}


@pytest.mark.parametrize("autocast", [False, True])
def test_compiled_quantized_layers_run_on_the_kernel_and_share_one_graph(platform, autocast):
    graphs, x = [], torch.randn(5, 64)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    run = torch.compile(lambda layer: layer(x).relu(), backend=backend, fullgraph=True)
    for _ in range(2):
        stock = QuantizedLinear(random_weight(Int8Format(), 8, 64), torch.randn(8), torch.float32)
        fast = copy.deepcopy(optimize(copy.deepcopy(stock), platform=platform))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            torch.testing.assert_close(run(fast), stock(x).relu())
        assert kernel_calls(fast) == {"planted": 1}
    assert len(graphs) == 1
