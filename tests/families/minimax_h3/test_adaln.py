"""MiniMax-H3's AdaLN cache and offload: exact, bounded, never stale, and counted by the plan."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from omni_core import Omni, explain
from omni_core.api import InputError
from omni_core.cli import main
from omni_core.families.minimax_h3 import adaln, seeded
from support.h3 import PROMPT, SMALL, made

pytestmark = pytest.mark.filterwarnings("ignore")

OFF = {"cache_config": {"minimax_h3_adaln_cache": False}}
OFFLOAD = {"cache_config": {"minimax_h3_adaln_offload": True}}
INT8 = {"quantization": {"transformer": "int8"}}
PROJECTION = "transformer_blocks.1.adaln_proj.linear"
CALLS = 3 * 2  # Three passes through two blocks.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded.save(tmp_path_factory.mktemp("h3"), references=False)


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    generator = torch.Generator().manual_seed(0)
    shapes = {"lora_A": (2, 16), "lora_B": (576, 2)}
    tensors = {
        f"transformer.{PROJECTION}.{name}.weight": torch.randn(shape, generator=generator) / 4
        for name, shape in shapes.items()
    }
    save_file(tensors, file := tmp_path_factory.mktemp("lora") / "a.safetensors")
    return str(file)


def ask(omni, **options):
    """Returns a request's bytes, and how many projections it computed."""
    cache = omni._stage._adaln_caches["transformer"]
    before = cache.misses
    result = omni.generate(PROMPT, seed=1, **SMALL | {"num_inference_steps": 4} | options)[0]
    return b"".join(map(np.ndarray.tobytes, made(result))), cache.misses - before


@pytest.mark.parametrize(
    ("weights", "placements"),
    [
        ({}, [{}, OFFLOAD, {"offload": "layer"}, OFFLOAD | {"offload": "layer"}]),
        (INT8 | {"offload": "module"}, [{}, OFFLOAD]),
    ],
    ids=["merged", "unmerged"],
)
def test_it_is_exact_and_follows_each_requests_lora(folder, lora, weights, placements):
    with Omni(folder, **weights, **OFF) as omni:
        (plain, _), (edited, _) = ask(omni), ask(omni, lora=lora)
        half = {"path": lora, "scale": 0.5}
        halved, _ = ask(omni, lora=half)
        assert ask(omni, lora=half) == (halved, CALLS)
    assert len({plain, edited, halved}) == 3
    for placement in placements:
        with Omni(folder, **weights, **placement) as omni:
            assert [ask(omni), ask(omni)] == [(plain, CALLS), (plain, 0)]
            assert [ask(omni, lora=lora), ask(omni, lora=lora)] == [(edited, CALLS), (edited, 0)]
            assert ask(omni, lora=half) == (halved, CALLS)
            assert ask(omni) == (plain, CALLS)
            assert ("weights on the host" in explain(omni)) == ("cache_config" in placement)


def test_a_change_of_weights_is_noticed(folder):
    with Omni(folder) as omni, torch.no_grad():
        model = omni._stage.pipeline.transformer
        layer, seen = model.get_submodule(PROJECTION), {ask(omni)[0]}
        for change in (
            lambda: layer.weight.mul_(2),
            lambda: setattr(layer.bias, "data", layer.bias + 1),
            lambda: setattr(layer, "weight", torch.nn.Parameter(layer.weight * 2)),
            lambda: model.time_embedder.linear_2.bias.add_(1),
        ):
            change()
            output, computed = ask(omni)
            assert (output in seen, computed) == (False, CALLS)
            seen.add(output)


def test_a_full_cache_keeps_the_running_schedule(folder, monkeypatch):
    step_bytes = 2 * 2 * 576 * 4  # Two blocks and two timesteps. The first step has only one.
    monkeypatch.setattr(adaln, "CACHE_BYTES", 3 * step_bytes // 2)
    with Omni(folder, dtype="float32") as omni:
        cache = omni._stage._adaln_caches["transformer"]
        first, _ = ask(omni)
        assert [ask(omni), ask(omni)] == [(first, 2)] * 2  # The third step never fits.
        assert [ask(omni, flow_shift=5)[1] for _ in range(2)] == [4, 2]
        assert cache.nbytes == adaln.CACHE_BYTES


def test_the_plan_shows_the_24_gib_that_the_offload_frees(folder, tmp_path, capsys):
    model = shutil.copytree(folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    # The class's defaults are the released model's sizes.
    config = {"_class_name": "MiniMaxH3Transformer3DModel"}
    (model / "transformer/config.json").write_text(json.dumps(config))

    def plan(*flags):
        common = ["--platform", "cuda", "--max-memory", "200GiB", "--offload", "none"]
        assert main(["plan", str(model), *common, *flags]) == 0
        return capsys.readouterr().out

    flag = "--cache-config", json.dumps(OFFLOAD["cache_config"])
    resident, offloaded = (json.loads(plan("--json", *more))["stages"][0] for more in ((), flag))
    one_block = 2 * 96768 * (2688 + 1)
    assert offloaded["on_demand_weight_bytes"] == 50 * one_block
    for figure in ("expected_peak_bytes", "offload_weight_bytes"):
        assert resident[figure] - offloaded[figure] == 49 * one_block  # One visits the device.
    assert resident["weight_bytes"] == offloaded["weight_bytes"]
    assert "24.2 GiB of them, loaded on demand" in plan("--minimax-h3-adaln-offload")


def test_its_keys_stand_beside_a_step_caches_options(folder):
    options = {"cache_interval": 2, "minimax_h3_adaln_offload": True}
    with Omni(folder, cache_backend="taylorseer_cache", cache_config=options) as omni:
        assert ask(omni)[0] == ask(omni)[0]
        assert "weights on the host" in explain(omni)
        assert "Step cache taylorseer_cache" in explain(omni)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache_config": {"minimax_h3_adaln_cache_path": "a"}}, "cache_path` is not available"),
        ({"cache_config": {"minimax_h3_ref_adaln_cache_path": "a"}}, "path` is not available"),
        ({"cache_config": {"minimax_h3_adaln_cache": "no"}}, "`minimax_h3_adaln_cache` must be"),
        (OFF | {"minimax_h3_adaln_cache": True}, "given twice"),
        ({"cache_config": {"minimax_h3_adaln_cache": True, "threshold": 1}}, "have no backend"),
    ],
)
def test_wrong_keys_are_refused_by_name(folder, settings, message):
    with pytest.raises(InputError, match=message):
        Omni(folder, **settings)
