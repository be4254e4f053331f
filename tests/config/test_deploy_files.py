"""Reading a deploy file: its encodings, its limits, and errors with file and line."""

import pickle
from importlib import resources
from pathlib import Path

import pytest

from omni_core.config.deploy.schema import json_schema
from omni_core.config.lora import Lora
from omni_core.plugin import InputError
from support.deploy import FIXTURES, backends, one, resolved


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_format_1_means_what_it_did():
    deployment = resolved(FIXTURES / "format-1.yaml")
    ears, mind, mouth, hand = sorted(deployment.stages, key=lambda stage: stage.stage_id)
    assert not deployment.async_chunk
    assert [list(s.inputs) for s in (ears, mind, mouth, hand)] == [[], [0], [1], [1]]
    assert (ears.kind, ears.model, ears.values["language"]) == ("transcribe", "ears", "no")
    assert (ears.settings.dtype, mind.settings.dtype) == ("float32", "float16")
    assert mind.inputs[0].extra == {"codec_chunk_frames": 25}
    assert mind.not_applying == ("moe_backend",)
    expected = {
        "system_prompt": "Réponds brièvement.",
        "kv_cache_memory_bytes": 2**26,
        "replayable": False,
        "max_model_len": 512,
        "default_sampling_params": {"temperature": 0.5, "max_tokens": 32},
    }
    assert {key: mind.values[key] for key in expected} == expected
    assert (mouth.replicas, mouth.env) == (((0,), (1,)), {"RELEASE": "1.10"})
    assert (mouth.supervision.step_timeout, mouth.supervision.max_restarts) == (60, 5)
    assert (hand.settings.offload.mode, hand.settings.offload.components) == ("layer", ("dit",))
    assert hand.settings.vae_tiling.tile == 256
    assert hand.settings.lora == (Lora("ink.safetensors", 0.5),)
    assert hand.settings.cache.options == {"threshold": 0.1}
    copy = pickle.loads(pickle.dumps(deployment))
    assert copy == deployment
    with pytest.raises(TypeError):
        copy.stages[0].values["dtype"] = "float16"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_ends_mean_the_same(encoding):
    text = (FIXTURES / "format-1.yaml").read_text("utf-8")
    Path("a.yaml").write_text(text, "utf-8")
    expected = resolved("a.yaml")
    mark = "" if encoding == "utf-8-sig" else "\ufeff"
    Path("a.yaml").write_text(mark + text, encoding, newline="\r\n")
    assert resolved("a.yaml") == expected  # The lines of its sources too.


def test_the_exported_schema_is_current():
    committed = resources.files("omni_core.config.deploy").joinpath("schema.json").read_text()
    assert committed == json_schema(), "Run `python -m omni_core.config.deploy.schema`."


@pytest.mark.parametrize("platform", backends())
def test_a_file_with_no_topology_resolves_on_every_platform(platform):
    stages = resolved(FIXTURES / "no-topology.yaml", on=platform).stages
    assert [(s.kind, list(s.inputs)) for s in stages] == [(None, []), (None, [0]), (None, [1])]
    assert stages[1].values["max_num_seqs"] == 8  # By a merge key.
    assert stages[1].values["engine_args"]["limit_mm_per_prompt"] == {"audio": 2}
    assert stages[2].inputs[1].name == "MooncakeTransferEngineConnector"
    assert stages[2].values["enforce_eager"] is (platform == "rocm")
    assert stages[0].replicas == (((2, 3),) if platform == "xpu" else ((0,),))


def test_merge_keys_yield_to_earlier_ones_and_to_the_mapping():
    merged = "engine_extras:\n  a: &a {x: 1, y: 1}\n  b: {<<: [*a, {x: 2, z: 2}], y: 3}"
    assert one(merged).values["engine_extras"]["b"] == {"x": 1, "y": 3, "z": 2}


@pytest.mark.parametrize(
    ("keys", "line", "nearest"),
    [
        ("max_num_seq: 1", 3, "max_num_seqs"),
        ("moe_backed: x", 3, "moe_backend"),
        ("engine_args:\n  dtype: float16\n  hf_overides: {}", 5, "hf_overrides"),
        ("runtime:\n  device: 0", 4, "devices"),
        ("parallel_config:\n  ulyses_degree: 1", 4, "ulysses_degree"),
        ("default_sampling_params:\n  seed: 1\n  temprature: 1", 5, "temperature"),
        ("offload:\n  mode: layer\n  component: [dit]", 5, "components"),
        (
            "offload:\n  mode: layer\n  layer_options:\n    dit:\n      resident_layer: 1",
            7,
            "resident_layers",
        ),
        ("cache_backend: first_block_cache\ncache_config:\n  treshold: 1", 5, "threshold"),
        ("lora:\n  - path: a\n    scal: 2", 5, "scale"),
        ("kind: difusion", 3, "diffusion"),
    ],
)
def test_a_misspelling_in_a_stage(keys, line, nearest):
    with pytest.raises(InputError, match=rf"^a.yaml:{line}: .*Did you mean '{nearest}'"):
        one(keys, "diffusion")


@pytest.mark.parametrize(
    ("keys", "stray"),
    [
        ("default_sampling_params: {negative_prompt: blurry, ugly}", "ugly"),
        ("default_sampling_params: {negative_prompt: blurry, low quality, seed: 1}", "low quality"),
        ("default_sampling_params: {guidance_scale: 7,5}", "5"),
        ("default_sampling_params: {guidance_scale:7.5}", "guidance_scale:7.5"),
        ("engine_extras: {a: [{b: one, two}]}", "two"),
        ("env: {CUDA_VISIBLE_DEVICES: 4,5}", "5"),
        ("default_sampling_params: {negative_prompt: blurry, bad_hands}", "bad_hands"),
        ("default_sampling_params: {scheduler: ddim, seed, karras}", "karras"),
        ("engine_args: {system_prompt: Be brief, kind}", "kind"),
    ],
)
def test_a_value_that_a_comma_cuts_short_is_refused_at_any_depth(keys, stray):
    with pytest.raises(InputError, match=f"^a.yaml:3: '{stray}' is read as a key .* in quotes"):
        one(keys, "diffusion")


def test_quoted_commas_and_keys_that_are_null_on_purpose_are_read():
    keys = "engine_extras: {a: 'x, y', b: , c: null, d: {e}, f: x,}"
    expected = {"a": "x, y", "b": None, "c": None, "d": {"e": None}, "f": "x"}
    assert one(keys).values["engine_extras"] == expected


@pytest.mark.parametrize(
    ("bare", "key"),
    [
        ("engine_args: {model: acme/chat, KEY}", "dtype"),
        ("engine_args: {system_prompt: 'Be brief', KEY}", "dtype"),
        ("default_sampling_params: {stop: END, KEY}", "seed"),
        ("engine_extras: {moe_backend: triton, KEY}", "some_flag"),
        ("engine_extras: {KEY}", "a.b"),
    ],
)
def test_a_settings_name_with_no_colon_still_means_null(bare, key):
    assert one(bare.replace("KEY", key)).values == one(bare.replace("KEY", f"{key}: null")).values


def test_nulls_in_an_override_of_the_generation_config_are_kept():
    values = one("override_generation_config: {num_beams: null}", engine="vllm").values
    assert (values["override_generation_config"], values["engine_args"]) == (
        {"num_beams": None},
        {},
    )


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(25)
)
TWO = "stages:\n- {stage_id: 0}\n- stage_id: 1\n"
REFUSALS = [
    ("dtype: float16\nstage: []", "2: .*'stages'"),
    ("connectors:\n  a:\n    nmae: x", "3: .*'name'"),
    ("connectors:\n  a:\n    name: SharedMemory", "3: .*'SharedMemoryConnector'"),
    ("duplex_session:\n  max_session: 1", "2: .*'max_sessions'"),
    ("edges:\n- form: 0", "2: .*'from'"),
    ("platforms:\n  rcom: {}", "2: .*'rocm'"),
    ("platforms:\n  musa:\n    stage: []", "3: .*'stages'"),
    ("platforms:\n  npu:\n    stages:\n    - stage_id: 4", "4: There is no stage 4"),
    ("pipeline: voice_chat", "1: .*'voice-chat'"),
    ("dtype: float16\n'dtype': float32", "2: Duplicate key 'dtype', first given at a.yaml:1"),
    ("stages:\n- stage_id: 0\n- stage_id: 0", "3: Duplicate stage_id 0"),
    ("stages:\n- {stage_id: 0}\n- model: x", "3: `stage_id` is missing"),
    (TWO + "  max_num_seqs: 0", "4: `max_num_seqs` must be greater"),
    (TWO + "  enforce_eager: 'no'", "4: `enforce_eager` must be true or false, not the text"),
    (TWO + "  gpu_memory_utilization: .nan", "4: `gpu_memory_utilization` must be"),
    (TWO + "  inputs: [7]", "4: There is no stage 7"),
    (TWO + "  inputs: [1]", "4: The stages make a cycle: 1 -> 1"),
    (TWO + "- {stage_id: 2}\nedges: [{from: 2, to: 0}]", "5: The stages make a cycle"),
    (TWO + "  input_connectors:\n    from_stage0: a", "5: .*'from_stage_0'"),
    (TWO + "  input_connectors: {from_stage_0: a}", "4: Unknown connector alias 'a'"),
    (TWO + "  inputs: []\nedges: [{from: 0, to: 1}]", "5: Stage 0 is not among the `inputs`"),
    (TWO + "  env: {'A=B': c}", "4: 'A=B' cannot be set"),
    ("later_key: 1\nversion: 2", "2: .*version 2.*Upgrade"),
    ("dtype: float16\nbase_config: a.yaml", "2: `base_config` makes a cycle"),
    ("base_config: absent.yaml", "1: .*absent.yaml, which is not a file"),
    ("dtype: float16\nstages: &s [*s]", "2: An alias refers to the value that holds it"),
    ("stages:\n\t- stage_id: 0", "2: This is not YAML"),
    ("dtype: !!python/name:os.getcwd", "1: The tag"),
    ("- dtype: float16", "1: A deploy file must be a mapping"),
    (BOMB, r"\d+: With its aliases expanded"),
    (MERGES, r"\d+: With its aliases expanded"),
    (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 20}]", "1: With its aliases expanded"),
    ("a: " + "[" * 100_000, "1: This nests more than 32 deep"),
    ("a:\n" + "- " * 5000, "2: This nests more than 32 deep"),
    ("a: " + "x" * 300_000, None),
]


@pytest.mark.parametrize(("text", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals_name_the_file_and_line(text, message):
    with pytest.raises(InputError, match=f"^a.yaml:{message}" if message else "a.yaml is over"):
        resolved(text)


def test_another_encoding_and_a_longer_cycle_of_bases():
    Path("b.yaml").write_bytes("dtype: float16\n# café\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"^b.yaml:2: .*UTF-8"):
        resolved("base_config: b.yaml")
    Path("b.yaml").write_text("\nbase_config: ./a.yaml")
    with pytest.raises(InputError, match=r"^b.yaml:2: .*a.yaml -> b.yaml -> a.yaml"):
        resolved("a.yaml")
