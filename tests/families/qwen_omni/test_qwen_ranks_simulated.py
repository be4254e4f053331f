"""A divided Thinker's graphs and waits on the simulated device, with a stand-in for its peer."""

import queue
from contextlib import closing
from unittest import mock

import pytest
import torch

from omni_core.api import Cores
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni import seeded
from omni_core.integrations.explain import kernel_calls
from omni_core.mesh.rank_group import RankGroup
from omni_core.mesh.serialization import encode
from omni_core.mesh.world import Mesh
from omni_core.runtime.stage_loading import open_stage
from omni_core.stages.text.engine import Prompt, Sampling

pytestmark = pytest.mark.simulated

LAYERS = 3
TOKENS = 5


class FirstOfTwo(RankGroup):
    """Stands in for a group whose other rank always has half of this one's results.

    Like a real collective call, a sum here cannot be replayed from a graph: its count would stop.
    """

    def __init__(self):
        super().__init__((0, 1))

    def sum(self, tensor):
        self.calls += 1
        return tensor.mul_(1.5)

    def all_gather(self, output, part, async_op=False):
        output.copy_(torch.cat([part, part / 2]))

    def all_gather_values(self, value):
        return [value, value]

    def broadcast_value(self, source, value):
        encode(value)  # It would wait for the device, if a message held one of its tensors.
        return value


def decode(simulated, folder, **values):
    """Returns a request's deliveries, its last step's counts and sums, and the kernels' calls."""
    ranks = Mesh(control=FirstOfTwo(), tensor=FirstOfTwo())
    values = {"dtype": "float32", "kv_cache_memory_bytes": 2**20, **values}
    config = StageConfig(kind="text", model=str(folder), values=values)
    with (
        mock.patch("omni_core.stages.text.engines.join", return_value=ranks),
        mock.patch("omni_core.stages.text.loading._matches_stock", return_value=True),
    ):
        stage = open_stage(config, simulated.selector, Cores(), None)
    with closing(stage):
        step, steps, deliveries = stage.engine._step, [], queue.SimpleQueue()

        def counting_step(batch):
            earlier_sums = ranks.tensor.calls
            with simulated.counting() as counts:
                step(batch)
            steps.append((counts, ranks.tensor.calls - earlier_sums))

        stage.engine._step = counting_step
        prompt = Prompt(tokens=range(20, 30), wants_hidden=True)
        stage.engine.start(prompt, Sampling(seed=0, max_tokens=TOKENS), deliveries.put)
        delivered = []
        while len(delivered) < TOKENS:
            delivered.append(deliveries.get(timeout=120))
            if isinstance(delivered[-1], BaseException):
                raise delivered[-1]
    return delivered, steps, kernel_calls(stage.components["model"])


def test_a_step_is_a_chain_of_graphs_that_waits_once(simulated, tmp_path):
    folder = seeded.save_qwen3_omni(tmp_path)
    expected, _, _ = decode(simulated, folder, enforce_eager=True)
    found, steps, calls = decode(simulated, folder)
    for replayed, eager in zip(found, expected, strict=True):
        assert replayed.ids == eager.ids
        torch.testing.assert_close(replayed.hidden.cpu(), eager.hidden.cpu())
    assert calls["replayed"] == TOKENS - 2  # After the prefill, and the step that is captured.
    assert calls["simulated.experts"] == LAYERS * TOKENS
    assert {sums for _, sums in steps} == {1 + 2 * LAYERS}
    counts, _ = steps[-1]
    assert counts.launches["graph"] == 2 * LAYERS + 1
    assert counts.waits.total() == 1, counts.waits
