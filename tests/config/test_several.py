"""Several models resolve as each would alone, and share the flags."""

import pytest

from omni_core import Omni, serve
from omni_core.api import InputError
from omni_core.cli import main
from omni_core.cli.parser import build_parser
from omni_core.config.deploy.several import SeveralModels
from support.deploy import resolved


def several(*models, **arguments):
    return resolved(model=SeveralModels(models), on="cpu", **arguments)


def inputs_of(deployment):
    return [(stage.stage_id, stage.kind, list(stage.inputs)) for stage in deployment.stages]


def test_stages_are_numbered_in_order_and_stay_within_their_model():
    deployment = several("embed", "text+talker+vocoder", "voice-chat", "diffusion")
    assert [model.stage_ids for model in deployment.models] == [(0,), (1, 2, 3), (4, 5, 6), (7,)]
    readers = {stage_id: inputs for stage_id, _, inputs in inputs_of(deployment) if inputs}
    assert readers == {2: [1], 3: [2], 5: [4], 6: [5]}


def test_the_first_voice_reads_each_chat_model():
    assert inputs_of(several("speech", "text", "speech", "text")) == [
        (1, "text", []),
        (2, "speech", []),
        (3, "text", []),
        (0, "speech", [1, 3]),
    ]


def test_a_flag_goes_to_the_models_that_take_it_and_an_override_to_one_stage():
    overrides = {"2": {"max_num_seqs": 3}}
    stages = several("transcribe", "diffusion", "text", offload="layer", stage_overrides=overrides)
    assert [stage.values.get("offload") for stage in stages.stages] == [None, "layer", None]
    assert [stage.values["max_num_seqs"] for stage in stages.stages] == [None, None, 3]


def test_a_context_for_all_stages_is_the_chat_models():
    def limits(*models, **arguments):
        stages = several(*models, max_model_len=4096, **arguments).stages
        return [stage.values.get("max_model_len") for stage in stages]

    assert limits("text", "embed") == [4096, None]
    assert limits("text", "embed", stage_overrides={"1": {"max_model_len": 64}}) == [4096, 64]
    assert limits("transcribe", "embed")[1] == 4096


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offload": "layer"}, "`offload` is for diffusion stages, and there is none here"),
        ({"revision": "v2"}, "`revision` describes one model"),
        ({"deploy": "voice-chat"}, "--deploy is for one MODEL"),
        ({"stage_overrides": {"2": {}}}, "no stage 2. The stages are: 0, 1"),
        ({"stage_overrides": {"1": {"inputs": [0]}}}, "cannot join several models"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        several("text", "embed", **arguments)


def test_deploy_files_must_agree_on_what_is_the_whole_servers(tmp_path):
    files = []
    for count in (2, 3):
        files.append(str(tmp_path / f"{count}.yaml"))
        text = (
            f"{{duplex_session: {{max_sessions: {count}}}, stages: [{{stage_id: 0, model: text}}]}}"
        )
        (tmp_path / f"{count}.yaml").write_text(text)
    assert several("embed", files[0], "text").sessions.max_sessions == 2
    with pytest.raises(InputError, match="`duplex_session` is for the whole server"):
        several(*files)


def test_a_flag_may_stand_between_models():
    typed = ["serve", "a", "--served-model-name", "x", "b", "--served-model-name", "y", "c"]
    assert build_parser().parse_args(typed).model == ["a", "b", "c"]


def test_names_are_checked_before_any_model_is_read(capsys):
    assert main(["serve", "a/a", "a/a"]) == 2
    assert "2 models would be called 'a/a'" in capsys.readouterr().err
    with pytest.raises(InputError, match="2 models, and --served-model-name names 1"):
        serve(["a/a", "a/b"], served_model_name="one")
    with pytest.raises(InputError, match="give the list to serve"):
        Omni(["a/a", "a/b"])
