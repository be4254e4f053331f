"""Every spelling of `quantization` resolves to one value, or is refused by name."""

import pytest

from omni_core.api import InputError
from omni_core.config.defaults import problems_with_defaults
from omni_core.config.deploy.runnable import refuse_unrunnable
from omni_core.config.settings import resolve
from omni_core.plugin import Default
from omni_core.stages.text.vllm_arguments import engine_arguments
from support.deploy import one, resolved

IGNORING = {"method": "fp8", "ignored_layers": ["to_out"]}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        ("", None),
        ("quantization: int8", "int8"),
        ("quantization: none", None),
        ("quantization: {vae: null}", None),
        ("quantization: {method: fp8, activation_scheme: dynamic}", "fp8"),
        ("diffusion_quantization_config: {method: fp8, ignored_layers: [to_out]}", IGNORING),
        ("""diffusion_quantization_config: '{"method": "int4"}'""", "int4"),
        ("quantization_config: int4", "int4"),
        (
            "quantization: {transformer: {method: int8}, vae: null, default: fp8}",
            {"transformer": "int8", "vae": None, "default": "fp8"},
        ),
    ],
)
def test_spellings_in_a_file(keys, value):
    stage = one(keys, model="diffusion")
    assert stage.values["quantization"] == value
    assert stage.settings.quantization == resolve({"quantization": value}).quantization
    assert not stage.not_applying


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantization": True}, "`quantization` must be like"),
        ({"quantization": "{int8"}, "is not JSON"),
        ({"quantization": {"ignored_layers": ["ff"]}}, "lacks a `method`"),
        ({"quantization": {"method": "fp8", "bits": 4}}, "Unknown key in `quantization`: 'bits'"),
        ({"quantization": {"method": "fp8", "ignored_layers": "ff"}}, "must be a list"),
        ({"quantization": {"method": "fp8", "activation_scheme": "static"}}, "'static'"),
        ({"quantization": "int8", "diffusion_quantization_config": "fp8"}, "disagree"),
        ({"quantization": {"unet": "in8"}}, "method 'in8'. Did you mean 'int8'"),
    ],
)
def test_a_wrong_value_is_refused_with_no_model(arguments, message):
    with pytest.raises(InputError, match=message):
        refuse_unrunnable(resolved(model="diffusion", **arguments))


def test_the_top_level_reaches_each_stage_that_can_and_a_stage_may_opt_out():
    stages = "- {stage_id: 0, model: transcribe}\n- {stage_id: 1, model: text, quantization: false}"
    deployment = resolved(f"quantization: int8\nstages:\n{stages}", on="cpu")
    assert [stage.values["quantization"] for stage in deployment.stages] == ["int8", None]
    with pytest.raises(InputError, match="`quantization` is for text and transcribe"):
        resolved(model="speech", quantization="int8")


def test_vllm_gets_its_own_methods_and_no_mapping(tmp_path):
    stages = "- {stage_id: 0, model: transcribe}\n- {stage_id: 1, model: text, engine: vllm}"
    deployment = resolved(f"quantization: awq\nstages:\n{stages}")
    refuse_unrunnable(deployment)
    whisper, text = deployment.stages
    assert engine_arguments(text.values, tmp_path)["quantization"] == "awq"
    assert (whisper.settings.quantization, whisper.not_applying) == (None, ("quantization",))
    with pytest.raises(InputError, match="vLLM takes only a method's name"):
        refuse_unrunnable(resolved(model="text", engine="vllm", quantization=IGNORING))


def test_a_stage_that_feeds_a_talker_refuses_it():
    with pytest.raises(InputError, match="`quantization: int8` is not available on the embedded"):
        refuse_unrunnable(resolved(model="text+talker+vocoder", on="cpu", quantization="int8"))


def test_no_backend_can_turn_it_on():
    defaults = {"quantization": Default("int8", "it is quicker")}
    assert resolve({}, defaults).quantization is None
    assert "only a user may turn it on" in problems_with_defaults(defaults)[0]
