"""What a LoRA costs on the simulated device, when it is fused at each load of a block."""

import copy

import pytest
import torch

from omni_core import optimize
from omni_core.weights.lora import edit
from omni_core.weights.lora.edit import LoraEdit
from support import error, models
from support.loras import save_lora

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def small_host_chunks(monkeypatch):
    """So that a tiny weight is many of the host's chunks, as a real one is."""
    monkeypatch.setattr(edit, "CHUNK", 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_weight_is_fused_whole(simulated, dtype, is_dense):
    base, up, down = torch.randn(256, 128).to(dtype), torch.randn(256, 4) / 8, torch.randn(4, 128)
    dense = torch.randn(256, 128) if is_dense else None
    weight, lora = base.to("sim"), LoraEdit(up, down, dense).to("sim")
    before = simulated.used
    with simulated.counting() as counts:
        lora.apply(weight)
    assert counts.launches.total() <= 4
    assert not counts.waits
    assert is_dense or counts.peak - before < weight.nbytes / 10
    exact = base.float() + up @ down + (dense if is_dense else 0)
    assert error(weight.cpu().float(), exact) < 1.2 * error(exact.to(dtype).float(), exact)


def test_under_layer_offload_a_lora_adds_three_launches_for_each_weight(simulated, tmp_path):
    stock = models.wan_transformer().bfloat16()
    deltas = save_lora(tmp_path / "lora.safetensors", {"transformer": stock})["transformer"]
    shapes = (1, 16, 2, 4, 4), (1,), (1, 7, 32)
    inputs = [torch.randn(shape).bfloat16().to("sim") for shape in shapes]
    steps, outputs = [], []
    for lora in (None, tmp_path / "lora.safetensors"):
        model = optimize(copy.deepcopy(stock), offload="layer", lora=lora)
        model(*inputs)
        with simulated.counting() as counts:
            outputs.append(model(*inputs).sample)
        steps.append(counts)
    assert 0 < steps[1].launches.total() - steps[0].launches.total() <= 3 * len(deltas)
    assert steps[1].waits.total() <= steps[0].waits.total()

    for name, delta in deltas.items():
        stock.get_parameter(name).add_(delta)
    expected = stock.to("sim")(*inputs).sample.cpu()
    assert error(outputs[1].cpu(), expected) < 0.03 < error(outputs[0].cpu(), expected)
