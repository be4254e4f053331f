"""Quantized layers, and LoRAs on them, give on two real ranks what they give on one."""

import pytest
import torch

from omni_core.integrations.routing import components
from omni_core.weights.offload.weight import is_elsewhere
from support import error
from support.loaded import CLIP, ask, load
from support.loras import save_lora
from support.quantized import quantized_layers

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = CLIP | {"width": 32, "max_sequence_length": 8}
GATHERED = {"enable_distributed_layerwise_offload": True}


def _answers(ranks, folder, lora, given):
    model = load(folder, ranks, "reference", quantization="int8", **given)
    layers = quantized_layers(model.pipeline).values()
    held = sum(not is_elsewhere(layer.quantized_values) for layer in layers) / len(layers)
    return [torch.from_numpy(ask(model, SMALL, chosen)) for chosen in (lora, None)], held


@pytest.fixture(scope="module")
def alone(checkpoint, tmp_path_factory):
    folder = checkpoint("wan21", torch.bfloat16)
    lora = str(tmp_path_factory.mktemp("lora") / "lora.safetensors")
    save_lora(lora, {"transformer": components(load(folder).pipeline)["transformer"]})
    expected, _ = _answers(None, folder, lora, {})
    assert error(*expected) > 1e-3
    return folder, lora, expected


@pytest.mark.parametrize(
    ("degree", "given"),
    [("ulysses", {}), ("cfg", {}), ("pipeline", {"offload": "layer"}), ("ulysses", GATHERED)],
    ids=["ulysses", "cfg", "pipeline", "gathered"],
)
def test_two_ranks_equal_one(two_ranks, alone, degree, given):
    folder, lora, expected = alone
    results = two_ranks.run(_answers, folder, lora, given, **{degree: 2})
    for answers, _ in results:
        assert max(map(error, answers, expected)) < 1e-5
    assert sum(held for _, held in results) == pytest.approx(1 if degree == "pipeline" else 2)
