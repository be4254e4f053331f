"""A stage's typed view is rebuilt from the public `StageSpec` alone."""

import json
import pickle
from dataclasses import replace

import pytest

from omni_core.api import StageSpec
from omni_core.config.deploy.documents import recipes
from omni_core.config.deploy.resolved import ConnectorConfig, StageConfig
from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.config.settings import Settings, resolve
from support.deploy import FIXTURES, one, resolved


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def round_trip(config):
    """The settings go through JSON, so that nothing can travel beside the keys."""
    fields = pickle.loads(pickle.dumps(config.spec_fields()))
    fields["settings"] = json.loads(json.dumps(fields["settings"]))
    return StageConfig.from_spec(StageSpec(**fields))


@pytest.mark.parametrize("deploy", [*recipes(), *map(str, sorted(FIXTURES.glob("*.yaml")))])
def test_every_stage_comes_back(deploy):
    for stage in resolved(deploy, on="rocm", command_line=True).stages:
        assert round_trip(stage) == stage


@pytest.mark.parametrize(
    "arguments",
    [
        {"enable_cpu_offload": True, "vae_use_slicing": True, "attention": "mine"},
        {"enable_distributed_layerwise_offload": True, "dtype": "float16", "platform": "cuda"},
        {"offload": {"mode": "layer", "layer_options": {"dit": {"resident_layers": 2}}}},
        {"max_memory": "1G", "lora": ["a", {"path": "b", "scale": 2, "component": "unet"}]},
        {"vae_tiling": {"tile": 64, "blend": "seamless"}, "graph_capture": False},
        {"cache_backend": "mag_cache", "cache_config": {"mag_threshold": 1}, "revision": "v2"},
    ],
)
def test_a_stage_gets_the_settings_that_optimize_would(arguments):
    rank = RankAssignment(rank=1, rendezvous="tcp://head:1")
    stage = replace(one("cfg_parallel_size: 2", "diffusion", **arguments), rank_assignment=rank)
    rebuilt = round_trip(stage)
    assert rebuilt == stage
    expected = resolve({"dtype": "bfloat16", "graph_capture": True, "platform": "cuda"} | arguments)
    assert replace(rebuilt.settings, sources={}, platform="cuda") == replace(expected, sources={})
    for name in arguments.keys() & expected.sources.keys():
        assert rebuilt.settings.was_argument(name)
    assert rebuilt.settings.was_given("dtype") is ("dtype" in arguments)


def test_a_spec_that_another_package_wrote_needs_only_the_keys_that_it_sets():
    settings = {"dtype": "float16", "offload": "layer", "heartbeat_timeout": 2}
    spec = StageSpec(
        stage_id=3, kind="diffusion", model="m", settings=settings, sources={"dtype": "mine"}
    )
    config = StageConfig.from_spec(spec)
    assert (config.stage_id, config.model, config.supervision.heartbeat_timeout) == (3, "m", 2)
    assert (config.settings.dtype, config.settings.offload.mode) == ("float16", "layer")
    assert config.settings.was_argument("dtype")


def test_the_typed_fields_of_a_config_made_by_hand_become_keys():
    config = StageConfig(
        kind="diffusion",
        settings=Settings(revision="v2"),
        inputs={4: ConnectorConfig(extra={"a": 1})},
        parallel=Parallel(ulysses=2),
    )
    rebuilt = round_trip(config)
    assert (rebuilt.settings, rebuilt.inputs) == (config.settings, config.inputs)
    assert rebuilt.parallel == config.parallel
