"""Pi0.5 on tiny seeded weights, beside transformers."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import PI05Processor

from omni_core import Omni
from omni_core.api import Actions, InputError, Progress
from omni_core.cli import main
from omni_core.families.pi05 import checkpoint as action_checkpoint
from omni_core.families.pi05.seeded import (
    HIGH,
    LOW,
    STATE,
    TASK,
    in_robot_units,
    load_stock,
    save_pi05,
    views,
)
from support.hub import mock_hub
from support.routes import calls_besides_linear
from support.server import serving
from support.tiny import edit_json, edit_tensors


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_pi05(tmp_path_factory.mktemp("pi05"))


@pytest.fixture(scope="module")
def stock(folder):
    return load_stock(folder)


@pytest.fixture(scope="module")
def omni(folder):
    with Omni(folder, platform="cpu") as running:
        yield running


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def act(omni, task=TASK, **changes):
    return omni.generate(task, **{"input": views(), "state": STATE, "seed": 3} | changes)[0].actions


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.allclose(actual, expected, atol=2e-3)


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize("prefix", ["", "model."], ids=["as in pi05_base", "as LeRobot tunes it"])
def test_lerobots_published_names_fill_the_right_tensors(copy, omni, prefix):
    file, backbone = copy / "model.safetensors", "paligemma_with_expert.paligemma"
    published = {
        f"{backbone}.lm_head.weight": "model.vlm.language_model.embed_tokens.weight",
        f"{backbone}.model.language_model.layers.0.self_attn.q_proj.weight": (
            "model.vlm.language_model.layers.0.self_attn.q_proj.weight"
        ),
        f"{backbone}.model.vision_tower.vision_model.embeddings.patch_embedding.weight": (
            "model.vlm.vision_tower.embeddings.patch_embedding.weight"
        ),
        "paligemma_with_expert.gemma_expert.model.layers.0.input_layernorm.dense.weight": (
            "model.dit.layers.0.input_layernorm.dense.weight"
        ),
        "time_mlp_in.weight": "embed_action_time.time_mlp_in.weight",
    }
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    assert not any("embed_tokens" in name for name in stored)
    edit_tensors(file, lambda tensors: {prefix + name: each for name, each in tensors.items()})
    with Omni(copy) as renamed:
        model = renamed._stage.components["model"]
        for name, parameter in published.items():
            assert torch.equal(model.get_parameter(parameter), stored[name])
        assert close(act(renamed), act(omni))


def test_by_id_it_is_checked_first_and_takes_its_backbones_processor(
    copy, omni, tmp_path, monkeypatch
):
    backbone = shutil.move(copy / "backbone", tmp_path / "backbone")
    file = copy / "policy_preprocessor.json"
    file.write_text(file.read_text().replace('"backbone"', '"some/backbone"'))
    other = shutil.copytree(copy, tmp_path / "other")
    edit_json(other / "config.json", use_relative_actions=True)
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("some/policy", other)
        hub.publish("some/policy", copy, "tuned")
        with pytest.raises(InputError, match="use_relative_actions"):
            Omni("some/policy")
        with pytest.raises(InputError, match=r"processor from some/backbone.*hf auth login"):
            Omni("some/policy", revision="tuned")
        assert not hub.asked_for("model.safetensors")
        hub.publish("some/backbone", backbone)
        with Omni("some/policy", revision="tuned") as downloaded:
            assert close(act(downloaded), act(omni))


def test_each_sample_matches_transformers(omni, stock):
    before, actions = calls_besides_linear(omni), act(omni, n=2)
    assert (actions.shape, actions.dtype) == ((2, 50, 4), np.float32)
    for i in range(2):
        assert close(actions[i], in_robot_units(stock(views(), TASK, STATE, 3 + i))[0])
    # In each of two layers: the pictures, the prompt, and ten steps.
    assert calls_besides_linear(omni) - before == {"cpu.attention": 2 * 2 * (1 + 1 + 10)}


def test_one_camera_as_an_array_in_fewer_steps(omni, stock):
    array, state = np.array(views()[0]), torch.tensor([STATE])
    actions = act(omni, input=array, state=state, num_inference_steps=3)
    assert close(actions, in_robot_units(stock(views()[:1], TASK, STATE, 3, 3)))


@pytest.mark.parametrize(
    "change", [{"task": "open the drawer"}, {"input": views()[::-1]}, {"state": HIGH}, {"seed": 4}]
)
def test_every_input_matters(omni, change):
    assert abs(act(omni, **change) - act(omni)).max() > 0.02


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": None}, "list of 4 finite"),
        ({"state": [1.0]}, "list of 4 finite"),  # It would be broadcast.
        ({"state": [0, 0, 0, float("nan")]}, "list of 4 finite"),
        ({"state": [0, 0, 0, [1]]}, "list of 4 finite"),
        ({"state": list("abcd")}, "list of 4 finite"),
        ({"input": None}, "1 to 2 pictures.*top, .*wrist"),
        ({"input": views() * 2}, "1 to 2 pictures"),
        ({"input": np.zeros((8, 8, 3))}, "uint8"),
        ({"input": Image.new("RGB", (999, 1))}, "Crop it"),
        ({"task": " "}, "no instruction"),
        ({"task": "go " * 200}, "Shorten it to 200"),
        ({"task": "lift <image>"}, "reserves"),
        ({"guidance_scale": 2}, "guidance_scale"),
    ],
)
def test_bad_input_is_refused(omni, change, message):
    with pytest.raises(InputError, match=message):
        act(omni, **change)


def test_a_cancelled_request_leaves_the_stage_as_it_was(omni):
    before = act(omni)
    stream = omni.stream(TASK, input=views(), state=STATE, num_inference_steps=10_000)
    assert isinstance(next(stream), Progress)
    stream.close()
    chunks = list(omni.stream(TASK, input=views(), state=STATE, seed=3))
    assert [chunk.step for chunk in chunks if isinstance(chunk, Progress)] == list(range(11))
    assert close([chunk.values for chunk in chunks if isinstance(chunk, Actions)], before)


def test_with_no_statistics_everything_is_normalised(copy, stock):
    for file in copy.glob("policy_*.json"):
        edit(file, lambda content: content["steps"][0].pop("state_file"))
    state = 2 * np.subtract(STATE, LOW) / np.subtract(HIGH, LOW) - 1
    with Omni(copy) as omni:
        assert close(act(omni, state=state), stock(views(), TASK, STATE, 3))
        assert omni.status()["stages"][0]["effective"]["action_units"] == "normalised"
        with pytest.raises(InputError, match="must be normalised"):
            act(omni)


def test_a_mean_and_deviation_undo_the_actions(copy, stock):
    file = copy / "policy_postprocessor.json"
    edit(file, lambda content: content["steps"][0]["config"]["norm_map"].update(ACTION="MEAN_STD"))
    tensors = {"action.mean": torch.tensor([5.0, 6.0]), "action.std": torch.tensor([2.0, 3.0])}
    save_file(tensors, next(copy.glob("*_unnormalizer_*")))
    with Omni(copy) as omni:
        assert close(act(omni), stock(views(), TASK, STATE, 3)[..., :2] * [2, 3] + [5, 6])


def test_transformers_own_layout_keeps_its_processors_stretch(copy, omni, stock):
    for file in copy.glob("policy_*"):
        file.unlink()
    edit(copy / "config.json", lambda content: content.update(model_type=content.pop("type")))
    ranges = {"state_q01": LOW, "state_q99": HIGH, "actions_q01": LOW, "actions_q99": HIGH}
    PI05Processor.from_pretrained(copy / "backbone", **ranges).save_pretrained(copy)
    with Omni(copy) as other:
        assert close(act(other), in_robot_units(stock(views(), TASK, STATE, 3, border=None)))
        assert not close(act(other), act(omni))


def test_a_checkpoint_from_an_early_lerobot_gets_its_padding(copy, omni):
    (file := copy / "train_config.json").write_text('{"policy": {}}')
    stock = load_stock(copy, LOW + [-1.0] * 28, HIGH + [1.0] * 28)
    with Omni(copy) as early:
        expected = stock(views(), TASK, STATE + [0] * 28, 3, border=-1)
        assert close(act(early), in_robot_units(expected))
    edit(file, lambda content: content.update(cudnn_deterministic=False))
    with Omni(copy) as later:
        assert close(act(later), act(omni))


@pytest.mark.parametrize("key", ["use_visual_memory", "image_resolution", "paligemma_variant"])
def test_a_variant_that_transformers_would_overlook_is_refused(copy, key):
    edit(copy / "config.json", lambda content: content.update({key: True}))
    with pytest.raises(InputError, match=key):
        Omni(copy)


def test_bfloat16_gives_nearly_the_same_actions(folder, omni):
    with Omni(folder, dtype="bfloat16") as narrow:
        assert np.corrcoef(act(narrow).ravel(), act(omni).ravel())[0, 1] > 0.95


def test_a_step_that_omni_lacks_is_refused_unless_it_is_off(copy):
    step = {"registry_name": "relative_actions_processor", "config": {"enabled": False}}
    file = copy / "policy_preprocessor.json"
    edit(file, lambda content: content["steps"].append(step))
    Omni(copy).close()
    edit(file, lambda content: content["steps"][-1]["config"].update(enabled=True))
    with pytest.raises(InputError, match="relative_actions_processor"):
        Omni(copy)


def test_a_missing_torchvision_names_the_extra(monkeypatch):
    monkeypatch.setattr(action_checkpoint, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"omni-core\[vision\]"):
        Omni("pi05")


def test_the_command_runs_the_recipe_on_a_folder(folder, omni, tmp_path):
    arguments = ["generate", str(folder), "--deploy", "pi05", "--prompt", TASK, "--seed", "3"]
    for i, view in enumerate(views()):
        view.save(tmp_path / f"{i}.png")
        arguments += ["--input", str(tmp_path / f"{i}.png")]
    arguments += ["--option", f"state={STATE}", "--debug", "-o", f"{tmp_path}/plan.json"]
    assert main(arguments) == 0
    assert close(json.loads((tmp_path / "plan.json").read_text()), act(omni)[0])
    (result,) = omni.generate(TASK, input=views(), state=STATE, n=2)
    assert close(list(map(np.load, result.save(tmp_path / "plan.npy"))), result.actions)


def uri(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_the_route_answers_and_refuses(folder, stock, tmp_path):
    body = {"instruction": TASK, "images": list(map(uri, views())), "state": STATE, "seed": 3}
    views()[0].save(tmp_path / "view.png")
    limits = "--max-steps", 20, "--max-n", 2, "--max-pixels", 400 * 400
    worker = "--stage-overrides", '{"0": {"distributed_executor_backend": "mp"}}'
    with serving(folder, *limits, *worker) as server:

        def post(**changes):
            content, kind = json.dumps(body | changes), {"Content-Type": "application/json"}
            return server.http.post("/v1/actions", content=content, headers=kind)

        answer = post(n=2).json()
        assert answer["seed"] == 3
        assert [sample["index"] for sample in answer["data"]] == [0, 1]
        expected = in_robot_units(stock(views(), TASK, STATE, 4))[0]
        assert close(answer["data"][1]["actions"], expected)
        for change, named in [
            ({"n": 3}, "--max-n"),
            ({"num_inference_steps": 21}, "--max-steps"),
            ({"images": [uri(Image.new("RGB", (500, 500)))]}, "--max-pixels"),
            ({"images": [str(tmp_path / "view.png")]}, "data URI"),
            ({"images": [f"{server.url}/health"]}, "--allow-media-host"),
            ({"images": ["data:image/png;base64,AAAA"]}, "not a picture"),
            ({"images": [uri(Image.new("RGB", (9000, 2)))]}, "Shrink"),
            ({"images": []}, "images"),
            ({"state": []}, "state"),
            ({"state": [1e300] * 4}, "state"),
            ({"state": [10**400] * 4}, "state"),
            ({"state": [float("nan")] * 4}, "state"),
            ({"instruction": ""}, "instruction"),
            ({"instruction": "\ud800"}, "instruction"),
            ({"colour": "red"}, "colour"),
            ({"guidance_scale": 10**400}, "guidance_scale"),
        ]:
            refusal = post(**change)
            assert refusal.status_code == 400, (named, refusal.text)
            assert named in refusal.json()["error"]["message"]
        for mode, size in [("1", (1, 1)), ("LA", (3, 3)), ("I;16", (2, 3)), ("P", (32, 1))]:
            assert post(images=[uri(Image.new(mode, size))], instruction="\0<bos>").is_success
        assert post(model="another").status_code == 404
        assert "/v1/actions" in server.http.post("/v1/audio/speech", json={"input": "Hi"}).text
        assert " ERROR " not in server.log


def test_a_deploy_files_model_config_is_honoured_or_refused(folder, omni):
    stated = {"num_inference_steps": 2, "image_feature_keys": ["top", "wrist"], "chunk_size": 50}
    with Omni(folder, model_class_name="Pi05Pipeline", model_config=stated) as configured:
        two = views()[:2]
        assert np.array_equal(
            act(configured, input=two), act(omni, input=two, num_inference_steps=2)
        )
        with pytest.raises(InputError, match="in the order top, wrist"):
            act(configured, input=two * 2)
    for stated, message in (
        (
            {"n_action_steps": 10},
            "`model_config.n_action_steps` is 10, but this checkpoint needs 50",
        ),
        ({"use_relative_actions": True}, "use_relative_actions"),
        ({"norm_stats": {}}, "norm_stats"),
    ):
        with pytest.raises(InputError, match=message):
            Omni(folder, model_config=stated)
