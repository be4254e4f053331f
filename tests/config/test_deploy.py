"""Resolving a deployment: precedence, kinds, devices, and `omni plan`."""

import json
import os
from pathlib import Path

import pytest

from omni_core.cli import main
from omni_core.cli.parser import build_parser
from omni_core.cli.settings import settings_of
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.runnable import refuse_unrunnable
from omni_core.config.lora import Lora
from omni_core.plugin import Host, InputError
from omni_core.plugin.discovery import known_backends
from omni_core.runtime.executors.cluster.layout import lay_out
from omni_core.stages.text.vllm_arguments import engine_arguments
from support import omni
from support.deploy import FIXTURES, backends, one, resolved


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def value_and_source(stage, key):
    return stage.values[key], stage.sources[key]


def test_precedence_from_the_platform_upwards():
    def caching(deploy=None, on="rocm", **arguments):
        return value_and_source(resolved(deploy, "voice-chat", on, **arguments).stages[1], key)

    key = "enable_prefix_caching"
    file = f"{key}: true\n"
    overlaid = file + f"platforms:\n  rocm:\n    stages: [{{stage_id: 1, {key}: false}}]"
    assert [caching(on=name)[0] for name in ("cpu", "cuda", "xpu")] == [True, True, False]
    assert caching()[1].startswith("the platform's default: ")
    assert caching(file) == (True, "a.yaml:1")
    assert caching(overlaid) == (False, "a.yaml:4")
    assert caching(overlaid, **{key: True}) == (True, "an argument")
    overrides = json.dumps({"1": {key: False}})
    assert caching(stage_overrides=overrides, **{key: True}) == (False, "--stage-overrides")


@pytest.mark.parametrize("platform", backends())
def test_a_backend_gives_its_defaults_with_their_reasons(platform):
    stage, defaults = one(on=platform), backends()[platform].defaults
    for key in defaults.keys() & {"dtype", "enable_prefix_caching", "graph_capture"}:
        assert stage.values[key] == defaults[key].value
        assert defaults[key].reason in stage.sources[key]
    assert "enable_prefix_caching" in defaults or stage.values["enable_prefix_caching"] is True
    assert not stage.settings.was_given("dtype")


def test_a_file_beats_its_recipe():
    stage = resolved(None, "voice-chat").stages[1]
    assert stage.sources["system_prompt"].startswith("recipes/voice-chat.yaml:")
    stage = resolved("stages: [{stage_id: 1, system_prompt: Hush.}]", "voice-chat").stages[1]
    assert value_and_source(stage, "system_prompt") == ("Hush.", "a.yaml:1")


def test_one_setting_by_file_overlay_variable_and_flags(monkeypatch):
    def offload(text, **arguments):
        (stage,) = resolved(text, "diffusion", command_line=True, **arguments).stages
        assert value_and_source(stage, "offload")[1] == stage.settings.sources["offload"]
        return stage.settings.offload.mode, stage.sources["offload"]

    file = "stages: [{stage_id: 0, enable_cpu_offload: true}]\n"
    overlay = file + "platforms: {cuda: {stages: [{stage_id: 0, %s}]}}"
    compact = overlay % "diffusion_offload_config: {mode: layer}"
    assert offload(None) == ("auto", "the command line's default")
    assert offload(file) == ("module", "a.yaml:1")
    assert offload(compact) == ("layer", "a.yaml:2")
    assert offload(overlay % "enable_cpu_offload: false") == ("none", "a.yaml:2")
    monkeypatch.setenv("OMNI_OFFLOAD", "none")
    assert offload(compact) == ("none", "OMNI_OFFLOAD")
    assert offload(compact, enable_layerwise_offload=True) == ("layer", "an argument")
    overrides = {0: {"offload": "module"}}
    assert offload(compact, offload="layer", stage_overrides=overrides)[0] == "module"


def test_a_value_from_a_file_counts_as_given():
    settings = one("dtype: float16\nvae_use_tiling: false", "diffusion", command_line=True).settings
    assert settings.was_given("dtype")
    assert settings.was_argument("vae_tiling")
    assert not settings.vae_tiling.tiles
    assert not one("dtype: auto").settings.was_given("dtype")


def test_a_layer_may_give_half_of_a_pair():
    keys = "lora_path: a\nlora_scale: 2\ncache_backend: sea_cache\ncache_config: {threshold: 1}"
    settings = one(keys, "diffusion", lora_scale=3, cache_config={"power_exp": 2}).settings
    assert (settings.lora, settings.cache.options) == ((Lora("a", 3),), {"power_exp": 2})
    settings = one(keys, "diffusion", lora="b", cache_backend="sea_cache").settings
    assert (settings.lora, settings.cache.options) == ((Lora("b", 2),), {"threshold": 1})
    assert one(keys, "diffusion", cache_backend="none").settings.cache is None


def test_inheritance():
    Path("sub").mkdir()
    Path("sub/root.yaml").write_text(
        """dtype: float16
connectors: {c: {extra: {a: 1, b: 1}}}
stages:
- {stage_id: 0, max_model_len: 64, max_num_seqs: 1, engine_args: {max_num_seqs: 2}}
- stage_id: 1
  input_connectors: {from_stage_0: c}
  default_sampling_params: {seed: 1, top_k: 1}
  hf_overrides: {a: 1}
  env: {A: 1}
platforms:
  cuda: {stages: [{stage_id: 1, max_num_seqs: 9, env: {C: 3}}]}
"""
    )
    Path("sub/base.yaml").write_text("base_config: root.yaml\ndtype: float32")
    first, second = resolved(
        """base_config: sub/base.yaml
connectors: {c: {extra: {b: 2}}}
stages:
- {stage_id: 1, default_sampling_params: {top_k: 2}, hf_overrides: {b: 2}, env: {B: 2}}
- {stage_id: 0, max_model_len: null}
"""
    ).stages
    assert value_and_source(first, "dtype") == ("float32", "sub/base.yaml:2")
    assert (first.values["max_model_len"], first.values["max_num_seqs"]) == (None, 2)
    merged = {"seed": 1, "top_k": 2}, "a.yaml:4 over sub/root.yaml:7"
    assert value_and_source(second, "default_sampling_params") == merged
    assert second.values["engine_args"] == {"hf_overrides": {"b": 2}}
    assert (second.env, second.inputs[0].extra) == ({"B": "2", "C": "3"}, {"a": 1, "b": 2})
    assert value_and_source(second, "max_num_seqs") == (9, "sub/root.yaml:11")


def test_what_model_may_name():
    on_top = "stages: [{stage_id: 2, voice: alto}]"
    for deployment in resolved(on_top, "voice-chat"), resolved(f"pipeline: voice-chat\n{on_top}"):
        assert [stage.kind for stage in deployment.stages] == ["transcribe", "text", "speech"]
        assert deployment.stages[2].values["voice"] == "alto"
        refuse_unrunnable(deployment)
    assert resolved(model="a.yaml") == resolved("a.yaml")
    with pytest.raises(InputError, match="none takes 'text'"):
        resolved("a.yaml", "text")
    Path("voice-chat").mkdir()
    assert [stage.model for stage in resolved(model="voice-chat").stages] == ["voice-chat"]


def test_a_model_is_looked_up_once_and_only_if_its_kind_is_unknown():
    def kinds_of(model, revision):
        asked.append(model)
        return ["text"]

    asked, cpu = [], backends()["cpu"]
    stages = "{stage_id: 0, kind: speech, model: a}, {stage_id: 1}, {stage_id: 2}"
    Path("a.yaml").write_text(f"stages: [{stages}]")
    resolve_deployment("b", "a.yaml", {}, cpu, kinds_of=kinds_of, device_count=2)
    resolve_deployment(
        "c", FIXTURES / "no-topology.yaml", {}, cpu, kinds_of=kinds_of, device_count=2
    )
    assert asked == ["b"]


def test_stages_come_after_those_that_they_read():
    text = "stages: [{stage_id: 0, inputs: [2]}, {stage_id: 1}, {stage_id: 2, inputs: []}]"
    assert [stage.stage_id for stage in resolved(text).stages] == [2, 0, 1]


def test_an_argument_goes_to_the_kinds_that_it_applies_to(monkeypatch):
    monkeypatch.setenv("OMNI_OFFLOAD", "layer")
    monkeypatch.setenv("DIFFUSION_ATTENTION_BACKEND", "FLASH_ATTN")
    given = {"voice": "alto", "max_num_seqs": 3, "max_restarts": 0, "offload": None}
    deployment = resolved(None, "voice-chat", command_line=True, async_chunk=False, **given)
    assert not deployment.async_chunk
    assert [stage.values.get("voice") for stage in deployment.stages] == [None, None, "alto"]
    for stage in deployment.stages:
        assert (stage.values["max_num_seqs"], stage.supervision.max_restarts) == (3, 0)
        assert (stage.settings.offload.mode, stage.settings.attention) == ("none", None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offload": "auto"}, "`offload` is for diffusion stages, and there is none"),
        ({"max_num_seq": 1}, "Did you mean 'max_num_seqs'"),
        ({"num_replicas": 0}, "`num_replicas` must be"),
        ({"async_chunk": "no"}, "true or false"),
        ({"stage_overrides": "{"}, "not JSON"),
        ({"stage_overrides": {"5": {}}}, "There is no stage 5"),
        ({"stage_overrides": {1: {"voise": "a"}}}, "--stage-overrides: .*'voice'"),
        ({"stage_overrides": {1: {"voice": "a"}}}, "is for speech and talker stages, and this"),
        ({"enforce_eager": True, "graph_capture": True}, "disagree"),
        ({"attention_backend": "FLASHINFER"}, "FLASHINFER has no kernel on cuda"),
    ],
)
def test_refused_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        resolved(None, "voice-chat", **arguments)


@pytest.mark.parametrize(
    ("platform", "version", "engine"),
    [("cuda", "0.35", "vllm"), ("cuda", None, "embedded"), ("cpu", "0.35", "embedded")],
)
def test_the_engine_and_what_it_has_no_use_for(monkeypatch, platform, version, engine):
    backends()
    monkeypatch.setattr(Host, "version", lambda self, name: version)
    keys = "moe_backend: triton\ngpu_memory_utilization: 0.5\nengine_extras: {seed: 1}"
    stage = one(keys, on=platform)
    assert stage.values["engine"] == engine
    assert "omni-core[vllm]" in stage.sources["engine"]
    passed = {"moe_backend": "triton", "seed": 1} if engine == "vllm" else {}
    idle = set() if passed else {"moe_backend", "engine_extras.seed"}
    idle |= {"gpu_memory_utilization"} if platform == "cpu" else set()
    assert (stage.values["engine_args"], set(stage.not_applying)) == (passed, idle)


def test_a_processors_arguments_among_the_extras_reach_vllm():
    stage = one("engine: vllm\nengine_extras: {mm_processor_kwargs: {max_pixels: 9}}")
    assert stage.values["engine_args"] == {"mm_processor_kwargs": {"max_pixels": 9}}


def test_a_file_for_a_video_model():
    keys = "devices: '0'\nmax_num_seqs: 2\ntensor_parallel_size: 1\nenforce_eager: true\n"
    keys += "max_model_len: 64\ndefault_sampling_params: {size: 64x32, guidance_scale_2: 3}"
    stage = one(keys, "diffusion")
    assert (stage.settings.graph_capture, stage.not_applying) == (False, ("max_model_len",))
    options = {"width": 64, "height": 32, "guidance_scale_2": 3}
    assert stage.values["default_sampling_params"] == options
    refuse_unrunnable(resolved("a.yaml", "diffusion"))
    assert one(keys, "diffusion", enforce_eager=False).settings.graph_capture
    assert not one("enforce_eager: false", "diffusion", on="cpu").settings.graph_capture


def test_an_enforce_eager_argument_beats_the_variable_even_when_false(monkeypatch):
    monkeypatch.setenv("OMNI_GRAPH_CAPTURE", "1")
    assert one("enforce_eager: false", on="npu").settings.graph_capture
    assert not one(on="npu", enforce_eager=False).settings.graph_capture
    assert not one(on="npu", stage_overrides={0: {"enforce_eager": False}}).settings.graph_capture


@pytest.mark.parametrize("platform", backends())
def test_attention_backends_name_kernels_that_exist(monkeypatch, platform):
    listed = getattr(backends()[platform].defaults.get("kernel_order"), "value", ())
    for name in {"TORCH_SDPA", *known_backends().get(platform, {}).get("attention", ())}:
        monkeypatch.setenv("DIFFUSION_ATTENTION_BACKEND", name)
        stage = one("attention: other", "diffusion", on=platform)
        assert stage.settings.attention in (*listed, "reference")
        assert stage.sources["attention_backend"] == "DIFFUSION_ATTENTION_BACKEND"
    assert one("", "diffusion", on=platform, attention="mine").settings.attention == "mine"
    stage = one("engine: vllm\nattention_backend: FLASHINFER", on=platform)
    assert (stage.values["attention_backend"], stage.settings.attention) == ("FLASHINFER", None)


@pytest.mark.parametrize(
    ("platform", "keys", "replicas", "in_process"),
    [
        ("cuda", "", [()], True),
        ("cuda", "devices: 0", [(0,)], True),
        ("cuda", "devices: [1]", [(1,)], False),
        ("cuda", "devices: '0, 1'", [(0, 1)], False),
        ("cuda", "devices: 0,1", [(0, 1)], False),
        ("cuda", "devices: [0, 1]", [(0, 1)], False),
        ("cuda", "num_replicas: 2", [(0,), (1,)], False),
        ("cuda", "num_replicas: 2\ndevices: 3,1", [(3,), (1,)], False),
        ("cuda", "num_replicas: 2\ndevices: 1,2\ntensor_parallel_size: 2", [(1, 2), (3, 4)], False),
        ("cuda", "num_replicas: 2\nparallel_config: {ring_degree: 2}", [(0, 1), (2, 3)], False),
        ("cuda", "env: {A: b}", [()], False),
        ("cuda", "distributed_executor_backend: mp", [()], False),
        ("cpu", "devices: 0", [(0,)], False),
        ("cpu", "num_replicas: 9", [()] * 9, False),
        ("cpu", "num_replicas: 2\ndevices: 2", [(2,), (3,)], False),
        ("cpu", "num_replicas: 2\ndevices: 0,1,2,4", [(0, 1), (2, 4)], False),
    ],
)
def test_devices(platform, keys, replicas, in_process):
    stage = one(keys, on=platform, count=5)
    assert (list(stage.replicas), stage.in_process) == (replicas, in_process)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("devices: 4", "Device 4 does not exist: 4 devices"),
        ("num_replicas: 5", "Device 4 does not exist"),
        ("tensor_parallel_size: 8", "Device 7 does not exist"),
        ("pipeline_parallel_size: 8\nengine: vllm", "Device 7 does not exist"),
        ("devices: 1,1\nnum_replicas: 2", "Device 1 is used twice"),
        ("devices: 0,2\nnum_replicas: 2\ntensor_parallel_size: 2", "Device 2 is used twice"),
        ("devices: 0,1,2\nnum_replicas: 2", "lists 3, for 2 replicas of width 1"),
        ("devices: 0\ntensor_parallel_size: 2", "lists 1"),
        ("devices: 0:1", "must be indices"),
        ("devices: []", "must be indices"),
        ("devices: true", "must be a whole number or text or a list"),
        ("tensor_parallel_size: 2000000000", "too many devices"),
        ("distributed_executor_backend: uni\ndevices: 1", r"`devices` \(a.yaml:4\) needs one"),
    ],
)
def test_refused_devices(keys, message):
    with pytest.raises(InputError, match=f"a.yaml:3: .*{message}"):
        one(keys, count=4)


@pytest.mark.parametrize(
    ("top", "keys", "message"),
    [
        ("duplex_session: {max_sessions: 1, warmup_frames: 0}", "", "1: `.*warmup_frames` is not"),
        ("pipeline: later", "", "1: `pipeline: later`"),
        ("quantization: awq", "", "1: Unknown quantization method .*need `engine: vllm`"),
        ("", "kind: talker, tensor_parallel_size: 2", "4: .* Give it to the text stage"),
        ("", "parallel_config: {ulysses_degree: 2}", "4: `parallel_config.ulysses_degree`"),
        ("", "model: null", "4: Stage 1 has no `model`"),
        (
            "connectors: {far: {name: MoriTransferEngineConnector}}",
            "input_connectors: {from_stage_0: far}",
            "4: MoriTransferEngineConnector is not",
        ),
    ],
)
def test_what_plans_but_cannot_run(top, keys, message):
    model = "" if "model" in keys else "model: text, "
    text = f"{top}\nstages:\n- {{stage_id: 0, model: text}}\n- {{stage_id: 1, {model}{keys}}}"
    deployment = resolved(text, on="cpu")
    with pytest.raises(InputError, match=f"^a.yaml:{message}"):
        refuse_unrunnable(deployment)


@pytest.mark.parametrize(
    ("keys", "ranks", "shards"),
    [
        ("hsdp_shard_size: 2", 2, 2),
        ("hsdp_shard_size: 2\nhsdp_replicate_size: 3", 6, 2),
        ("ulysses_degree: 2\ncfg_parallel_size: 2", 4, 4),
        ("ulysses_degree: 4\nhsdp_shard_size: -1\nhsdp_replicate_size: 2", 4, 2),
    ],
)
def test_hsdp_uses_the_ranks_of_the_other_degrees(keys, ranks, shards):
    stage = one(f"use_hsdp: true\n{keys}", "diffusion")
    assert (stage.parallel.size, stage.parallel.hsdp_shards) == (ranks, shards)
    assert not stage.in_process


@pytest.mark.parametrize(
    ("degrees", "message"),
    [
        ({"use_hsdp": None, "hsdp_shard_size": 2}, "does nothing without `use_hsdp`"),
        ({}, "Give an `hsdp_shard_size`"),
        ({"hsdp_shard_size": 0, "ulysses_degree": 2}, "Give an `hsdp_shard_size`"),
        ({"hsdp_shard_size": 2, "ulysses_degree": 4}, "the denoiser's 4 ranks"),
        ({"hsdp_replicate_size": 2, "ulysses_degree": 5}, "the denoiser's 5 ranks"),
        ({"hsdp_replicate_size": 2, "ulysses_degree": 2}, "An `hsdp_replicate_size` of 2"),
        ({"hsdp_shard_size": 2, "vae_patch_parallel_size": 4}, "HSDP's 2 ranks"),
        ({"tensor_parallel_size": 2}, "`use_hsdp` and `tensor_parallel_size`"),
        ({"pipeline_parallel_size": 2}, "`use_hsdp` and `pipeline_parallel_size`"),
    ],
)
def test_hsdp_that_does_not_fit_the_ranks_is_refused(degrees, message):
    with pytest.raises(InputError, match=message):
        refuse_unrunnable(resolved(None, "diffusion", **{"use_hsdp": True} | degrees))


def test_a_nested_option_beats_a_flat_one_below_it():
    overrides = {0: {"default_sampling_params": {"extra_args": {"flow_shift": 6}}}}
    keys = "default_sampling_params: {flow_shift: 10, seed: 4}"
    stage = one(keys, "diffusion", stage_overrides=overrides)
    assert stage.values["default_sampling_params"] == {"flow_shift": 6, "seed": 4}
    with pytest.raises(InputError, match="`flow_shift` is given twice"):
        one("default_sampling_params: {flow_shift: 10, extra_args: {flow_shift: 6}}", "diffusion")
    with pytest.raises(InputError, match="`extra_args` must be a mapping"):
        one("default_sampling_params: {extra_args: 3}", "diffusion")


def test_vllm_omnis_spellings_of_a_diffusion_stages_options():
    options = "{max_tokens: 1, temperature: 0, seed: 4, extra_args: {flow_shift: 6}}"
    stage = one(f"default_sampling_params: {options}", "diffusion")
    assert stage.values["default_sampling_params"] == {"seed": 4, "flow_shift": 6}
    assert stage.not_applying == tuple(
        f"default_sampling_params.{name}" for name in ("max_tokens", "temperature")
    )
    # Some pipelines have a temperature of their own.
    stage = one("default_sampling_params: {temperature: 2}", "diffusion")
    assert stage.values["default_sampling_params"] == {"temperature": 2}


def test_kinds_and_connectors_of_other_packages_are_named_without_loading(tmp_path, monkeypatch):
    info = tmp_path / "more-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: more\nVersion: 1\n")
    points = "[omni.stages]\nshout = absent:x\n[omni.connectors]\nWire = absent:y\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    deployment = resolved(
        """connectors: {w: {name: Wire}}
stages:
- {stage_id: 0, model: text, output_connectors: {to_stage_1: w}}
- {stage_id: 1, kind: shout, engine_extras: {marks: 3}}"""
    )
    refuse_unrunnable(deployment)
    stage = deployment.stages[1]
    assert (stage.values["engine_extras"], stage.not_applying) == ({"marks": 3}, ())
    assert stage.inputs[0].name == "Wire"


def test_flags():
    parse = build_parser().parse_args
    words = "generate --omni --deploy-config a.yaml --voice v --language en --cache-config {}"
    arguments = parse([*words.split(), "--stage-init-timeout", "5"])
    assert (arguments.deploy, arguments.request_voice, arguments.output) == ("a.yaml", "v", None)
    assert settings_of(arguments) == {"cache_config": "{}", "stage_init_timeout": 5}
    assert settings_of(parse(["plan", "model", "--ray-address", "x"])) == {"ray_address": "x"}


MIXED = """stages:
- {stage_id: 0, model: text}
- {stage_id: 1, model: text, platform: rocm, num_replicas: 8}
- {stage_id: 2, model: speech, distributed_executor_backend: uni}
platforms:
  cuda: {stages: [{stage_id: 1, max_num_seqs: 1}, {stage_id: 2, platform: cpu}]}
  rocm: {stages: [{stage_id: 1, max_num_seqs: 2}]}
"""


def test_a_stage_is_resolved_for_its_own_platform(monkeypatch):
    monkeypatch.setenv("OMNI_PLATFORM", "cuda")
    stages = resolved(MIXED, count=1, platform="cuda").stages
    assert [(stage.platform, stage.settings.platform, stage.in_process) for stage in stages] == [
        ("cuda", "cuda", True), ("rocm", "rocm", False), ("cpu", "cpu", True)
    ]  # fmt: skip
    assert [stage.sources["platform"] for stage in stages[1:]] == ["a.yaml:3", "a.yaml:6"]
    assert stages[1].values["max_num_seqs"] == 2
    for stage in stages:
        assert stage.settings.dtype == backends()[stage.platform].defaults["dtype"].value
    assert len({stage.settings.dtype for stage in stages}) == 2
    moved = resolved(MIXED, stage_overrides={"0": {"platform": "npu"}}).stages[0]
    assert (moved.platform, moved.in_process) == ("npu", False)
    with pytest.raises(InputError, match=r"a.yaml:3: Unknown platform 'rcom'"):
        resolved(MIXED.replace("platform: rocm", "platform: rcom"))
    with pytest.raises(InputError, match=r"a.yaml:7: The overlay for rocm moves a stage"):
        resolved(MIXED.replace("max_num_seqs: 2", "platform: npu"))


def test_a_ray_address_sends_stages_to_ray_where_devices_are_the_clusters():
    text = MIXED.replace("platform: rocm, ", "")
    with pytest.raises(InputError, match="Device 7 does not exist"):
        resolved(text, count=1)
    deployment = resolved(text, count=1, ray_address="head:6379")
    refuse_unrunnable(deployment)
    assert deployment.ray_address == "head:6379"
    assert [stage.on_ray for stage in deployment.stages] == [True, True, False]
    with pytest.raises(InputError, match="`ray_address` must be text"):
        resolved(text, ray_address=6379)
    with pytest.raises(InputError, match="none would use the Ray address"):
        refuse_unrunnable(resolved(text, ray_address="auto", distributed_executor_backend="mp"))


def test_devices_that_one_process_spans_or_shares_make_one_bundle():
    deployment = resolved(
        """stages:
- {stage_id: 0, model: text, engine: vllm, tensor_parallel_size: 2, devices: "1,2"}
- {stage_id: 1, model: diffusion, cfg_parallel_size: 2, devices: "2,3"}
- {stage_id: 2, model: speech, num_replicas: 2, devices: "0,1"}
- {stage_id: 3, model: speech}
- {stage_id: 4, model: diffusion, cfg_parallel_size: 2, platform: cpu}"""
    )
    spots = lay_out(deployment.stages, lambda platform: platform == "cpu")
    assert {
        key: (spot.group.bundles, spot.bundle, spot.devices) for key, spot in spots.items()
    } == {
        (0, 0, 0): ([2, 1], 0, (0, 1)),
        (1, 0, 0): ([2, 1], 0, (1,)),
        (1, 0, 1): ([2, 1], 1, (0,)),
        (2, 0, 0): ([1], 0, (0,)),
        (2, 1, 0): ([2, 1], 0, (0,)),
        (3, 0, 0): ([1], 0, (0,)),
        (4, 0, 0): ([0, 0], 0, ()),
        (4, 0, 1): ([0, 0], 1, ()),
    }
    assert len({spot.group for spot in spots.values()}) == 3


@pytest.mark.parametrize(("width", "executor"), [(1, "uni"), (2, "mp")])
def test_vllm_on_ray_uses_its_actors_devices(width, executor):
    stage = one(f"engine: vllm\ntensor_parallel_size: {width}", ray_address="auto")
    assert engine_arguments(stage.values, Path("m"))["distributed_executor_backend"] == executor


def test_plan_shows_another_platform(capsys):
    assert main(["plan", "voice-chat", "--platform", "rocm"]) == 0
    printed = capsys.readouterr().out
    rows = [line.split(None, 2) for line in printed.splitlines()]
    place = resolved(None, "voice-chat", "rocm").stages[1].sources["enable_prefix_caching"]
    assert ["platform", "rocm"] in rows
    assert ["enable_prefix_caching", "false", place] in rows


def test_plan_as_json_says_what_cannot_run():
    done = omni("plan", "--deploy", FIXTURES / "no-topology.yaml", "--platform", "xpu", "--json")
    report = json.loads(done.stdout)
    first = report["stages"][0]
    assert done.returncode == 2
    assert (report["platform"], first["devices"], first["kind"]) == ("xpu", [2, 3], None)
    assert first["sources"]["devices"].endswith("no-topology.yaml:42")
    assert "three_part_speaker" in report["cannot_run"][0]


def test_plan_counts_the_cores_of_the_process():
    cores = len(os.sched_getaffinity(0))
    Path("a.yaml").write_text(f"stages:\n- stage_id: 0\n  devices: {cores}")
    done = omni("plan", "a.yaml", "--platform", "cpu")
    assert done.returncode == 2
    assert f"a.yaml:3: Device {cores} does not exist" in done.stderr
