"""`omni plan` refuses whatever `omni serve` would, where no weights are needed to know."""

import json

import pytest

from omni_core import Omni
from omni_core.cli import main
from omni_core.families.omnivoice.stage import OmniVoiceStage
from omni_core.plugin import InputError
from omni_core.runtime import preflight
from omni_core.runtime.executors import local
from omni_core.stages.diffusion.stage import DiffusionStage
from omni_core.stages.speech.stage import SpeechStage
from omni_core.stages.text.stage import TextStage
from omni_core.stages.transcribe.stage import TranscribeStage
from support.deploy import resolved

WHISPER = "kind: transcribe, model: openai/whisper-tiny"
PIPER = "kind: speech, model: rhasspy/piper-voices"
MOONCAKE = "connectors: {far: {name: MooncakeTransferEngineConnector, extra: {protocol: udp}}}"


@pytest.fixture
def write(tmp_path, checkpoint):
    """In a stage's keys, LLAMA, DDPM and WAN stand for those tiny models."""

    def write(*stages, top=""):
        lines = [f"- {{stage_id: {number}, {keys}}}" for number, keys in enumerate(stages)]
        text = "\n".join(["stages:", *lines, top])
        for name in ("llama", "ddpm", "wan"):
            if name.upper() in text:
                text = text.replace(name.upper(), f"model: {checkpoint(name)}")
        (path := tmp_path / "a.yaml").write_text(text)
        return str(path)

    return write


@pytest.mark.parametrize(
    ("stages", "top", "message"),
    [
        ([WHISPER, "LLAMA", PIPER, "DDPM"], "", r"Stage 3 .* makes Audio.*`inputs: \[\]`"),
        (["DDPM", "LLAMA"], "", r"Stage 1 \(text\) takes Text, .* makes Picture"),
        (["WAN", "DDPM"], "", "takes Text or Picture, .* makes Video"),
        (["LLAMA", WHISPER], "", "takes Audio, .* makes Text"),
        (["LLAMA, default_sampling_params: {temperature: '0,5'}"], "", "`temperature` must be"),
        (["LLAMA, default_sampling_params: {stop: ''}"], "", "Each `stop`"),
        (["LLAMA, default_sampling_params: {seed: -1}"], "", "`seed` must be"),
        (["LLAMA, default_sampling_params: {voice: a}"], "", "Unknown key .* 'voice'"),
        ([f"{WHISPER}, default_sampling_params: {{top_k: 1}}"], "", "Unknown key .* 'top_k'"),
        ([f"{PIPER}, transcribe_model: a/b"], "", "only for OmniVoice"),
        (["LLAMA, kind: vocoder"], "", "talker"),
        (["LLAMA", f"{PIPER}, input_connectors: {{from_stage_0: far}}"], MOONCAKE, "'udp'"),
    ],
)
def test_plan_and_a_start_refuse_alike_before_any_stage_opens(
    write, capsys, monkeypatch, stages, top, message
):
    monkeypatch.setattr(local, "open_stage", lambda *_: pytest.fail("A stage was opened."))
    file = write(*stages, top=top)
    with pytest.raises(InputError, match=message) as refusal:
        Omni(deploy=file, platform="cpu")
    assert main(["plan", file, "--platform", "cpu", "--json"]) == 2
    printed = capsys.readouterr()
    assert json.loads(printed.out)["cannot_run"][0] == str(refusal.value)
    assert str(refusal.value) in printed.err


def test_a_recipe_cut_down_to_one_part_is_refused():
    deployment = resolved(None, "minimax-h3", "cpu", model_stage="denoiser")
    assert list(preflight.start_obstacles(deployment)) == [
        "The denoiser needs the encoder before it. Add that stage."
    ]


def test_a_decimal_comma_in_a_block_mapping(tmp_path, checkpoint, capsys):
    lines = ["stages:", "- stage_id: 0", "  default_sampling_params:", "    temperature: 0,5"]
    (file := tmp_path / "a.yaml").write_text("\n".join(lines))
    assert main(["plan", str(checkpoint("llama")), "--deploy", str(file)]) == 2
    assert "`temperature` must be a number from 0 to 2, not '0,5'" in capsys.readouterr().err


def test_plan_refuses_a_model_that_would_not_load(write, tmp_path, capsys):
    assert main(["plan", write(f"kind: text, model: {tmp_path}"), "--platform", "cpu"]) == 2
    assert "config.json" in capsys.readouterr().err


def test_stages_that_fit_or_are_independent_have_nothing_against_them(write, capsys):
    file = write(WHISPER, "LLAMA", PIPER, "DDPM, inputs: []", "WAN")
    assert main(["plan", file, "--platform", "cpu", "--json"]) == 0, capsys.readouterr().err
    assert json.loads(capsys.readouterr().out)["cannot_run"] == []


@pytest.mark.parametrize(
    ("interface", "stage_class"),
    [
        (preflight.INTERFACES_BY_KIND["text"], TextStage),
        (preflight.INTERFACES_BY_KIND["transcribe"], TranscribeStage),
        (preflight.INTERFACES_BY_KIND["speech"], SpeechStage),
        (preflight.INTERFACES_BY_KIND["speech"], OmniVoiceStage),
        (preflight.INTERFACES_BY_KIND["diffusion"], DiffusionStage),
    ],
)
def test_what_is_known_without_torch_is_what_the_stage_declares(interface, stage_class):
    assert interface.takes == tuple(kind.__name__ for kind in stage_class.takes)
    if interface.makes is not None:
        assert interface.makes == (stage_class.makes.__name__,)
