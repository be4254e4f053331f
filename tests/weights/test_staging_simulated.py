"""Layer offload on the simulated device, where the host cannot pin the weights."""

import pytest
import torch

from omni_core import explain, optimize
from omni_core.weights.memory import pages
from omni_core.weights.offload import host
from support import pipelines

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]

BLOCKS = 6


def test_the_ring_waits_once_a_block_and_never_for_a_copy(simulated, monkeypatch, caplog):
    inputs = torch.randn(1, 16, 1, 4, 4), torch.tensor([5]), torch.randn(1, 3, 32)
    inputs = [tensor.to(simulated.device) for tensor in inputs]

    def second_pass(share_of_model_free):
        torch.manual_seed(0)
        model = pipelines.wan_transformer(num_layers=BLOCKS, ffn_dim=1024)
        size = sum(weight.nbytes for weight in model.blocks.parameters())
        monkeypatch.setattr(host, "free_on_host", lambda: int(share_of_model_free * size))
        # They come from the device, so the host must find room for all of them.
        optimize(model.to(simulated.device), offload="layer")
        model(*inputs)
        with simulated.counting() as counts:
            output = model(*inputs).sample
        return model, output.cpu(), counts.waits.total()

    _, expected, pinned_waits = second_pass(10)
    assert not caplog.text

    model, output, staged_waits = second_pass(1)
    assert torch.equal(output, expected)
    assert staged_waits == pinned_waits + BLOCKS
    assert all(pages.is_mapped(block.ffn.net[2].weight) for block in model.blocks)
    assert "through a staging ring" in explain(model)
    assert "pinned staging ring" in caplog.text

    model, output, blocking_waits = second_pass(0.1)
    assert torch.equal(output, expected)
    assert blocking_waits == pinned_waits + len(list(model.blocks.parameters()))
    assert "Nothing is prefetched" in caplog.text
    monkeypatch.setattr(host, "free_on_host", lambda: 0)
    optimize(model, offload="module")
    assert "Each component will load more slowly" in caplog.text
