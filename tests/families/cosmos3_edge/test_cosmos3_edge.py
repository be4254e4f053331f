"""Cosmos3 Edge: told from Cosmos3 by its files, with its own defaults and refusals."""

import json
import sys

import pytest
from PIL import Image

from omni_core import Omni, explain
from omni_core.api import InputError, Request, Video
from omni_core.bench.diffusers_case import PROMPT
from omni_core.cli import main
from omni_core.families.cosmos3 import seeded as cosmos3_seeded
from omni_core.families.cosmos3_edge import seeded
from omni_core.media.video import write_video
from omni_core.stages.diffusion.arguments import pipeline_call
from omni_core.testing.seeded import picture, save_pipeline
from support.families import distance, http, ours, read_mp4, stock

CLIP = {"width": 64, "height": 32, "num_frames": 5, "num_inference_steps": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded.save_checkpoint(tmp_path_factory.mktemp("edge"))


@pytest.fixture(scope="module")
def by_makers(tmp_path_factory):
    """The same weights, with the scheduler that the makers put in place of the published one."""
    return save_pipeline(seeded.generation, tmp_path_factory.mktemp("makers"))


@pytest.fixture(scope="module")
def omni(folder):
    with Omni(folder, platform="cpu") as omni:
        yield omni


def test_it_equals_diffusers_with_the_makers_schedule(omni, folder, by_makers, tmp_path):
    expected = stock(by_makers, guidance_scale=5, **CLIP)
    assert distance(ours(omni, **CLIP), expected) <= 1
    assert distance(stock(folder, guidance_scale=5, **CLIP), expected) > 1
    assert "cpu.attention" in explain(omni).partition("transformer: platform")[2]
    start = CLIP | {"input": picture(0, 64, 32), "flow_shift": 10}
    assert distance(ours(omni, **start), stock(by_makers, guidance_scale=5, **start)) <= 1
    with http(omni, tmp_path) as client:
        answer = client.post("/v1/videos/sync", json={"prompt": PROMPT, **CLIP})
    frames, fps, sound, _ = read_mp4(answer.content)
    assert (len(frames), fps, sound) == (5, 24, None)


def test_the_command_makes_a_picture(folder, by_makers, tmp_path):
    command = ["generate", folder, "--deploy", "cosmos3-edge", "--prompt", PROMPT, "--seed", 3]
    command += ["--size", "64x32", "--steps", 3, "--frames", 1, "-o", tmp_path / "still.png"]
    assert main(list(map(str, command))) == 0
    expected = stock(by_makers, guidance_scale=4, **CLIP | {"num_frames": 1})
    assert distance([Image.open(tmp_path / "still.png")], expected) <= 1


@pytest.mark.parametrize(
    ("request_", "size"),
    [
        ({}, (832, 480, 121)),
        ({"options": {"num_frames": 1}}, (640, 640, 1)),
        ({"input": picture(0, 30, 52)}, (480, 832, 121)),
    ],
)
def test_default_sizes(omni, request_, size):
    (stage,) = omni._stages.values()
    arguments = pipeline_call(stage.pipeline, Request(seed=0, prompt=PROMPT, **request_)).arguments
    assert (arguments["width"], arguments["height"], arguments["num_frames"]) == size
    assert arguments["num_inference_steps"] == 50


def test_the_plan_tells_edge_from_cosmos3(folder, tmp_path, capsys):
    for model, stage, size in [
        (folder, "Cosmos3EdgeStage", "832x480, 121 frames"),
        (cosmos3_seeded.save_checkpoint(tmp_path), "Cosmos3Stage", "1280x720, 189 frames"),
    ]:
        assert main(["plan", str(model)]) == 0
        plan = capsys.readouterr().out
        assert stage in plan
        assert size in plan


def test_sound_transfer_and_video_input_are_refused_by_name(omni, tmp_path):
    write_video(Video(sample=0, frames=[picture()] * 5, fps=24), None, tmp_path / "given.mp4")
    for options, message in [
        ({"enable_sound": True}, "Edge makes no sound"),
        ({"depth": True}, "transfer on Cosmos3 Edge"),
        ({"video": [picture()] * 5}, "Edge on video input"),
        ({"input": tmp_path / "given.mp4"}, "Edge on video input"),
    ]:
        with pytest.raises(InputError, match=message):
            ours(omni, **CLIP, **options)
    with http(omni, tmp_path) as client:
        answer = client.post("/v1/videos/sync", json={"prompt": PROMPT, "generate_sound": True})
    assert (answer.status_code, "makes no sound" in answer.text) == (400, True)
    assert len(ours(omni, enable_sound=False, **CLIP)) == 5


def test_offload_and_quantization(omni, folder):
    made = []
    for offload in ("none", "module", "layer"):
        with Omni(folder, offload=offload, quantization="int8") as quantized:
            made.append(ours(quantized, **CLIP))
    assert distance(made[1], made[0]) == distance(made[2], made[0]) == 0
    assert 0 < distance(made[0], ours(omni, **CLIP)) < 20


@pytest.mark.parametrize("degree", ["ulysses_degree", "cfg_parallel_size"])
def test_two_ranks_equal_one(omni, folder, degree):
    with Omni(folder, **{degree: 2}) as divided:
        assert distance(ours(divided, **CLIP), ours(omni, **CLIP)) <= 1


def deploy_file(tmp_path, model_config):
    stage = {"stage_id": 0, "model_class_name": "Cosmos3OmniDiffusersPipeline"}
    content = {
        "pipeline": "cosmos3_omni_deploy",
        "stages": [stage | {"model_config": model_config}],
    }
    (tmp_path / "deploy.yaml").write_text(json.dumps(content))
    return str(tmp_path / "deploy.yaml")


@pytest.mark.parametrize("save", [seeded.save_checkpoint, cosmos3_seeded.save_checkpoint])
def test_only_the_operator_turns_the_guardrail_off(save, tmp_path, monkeypatch, caplog):
    model = save(tmp_path / "model")
    monkeypatch.setitem(sys.modules, "cosmos_guardrail", None)
    with pytest.raises(InputError, match=r"omni-core\[cosmos\]"):
        Omni(model, deploy=deploy_file(tmp_path, {"guardrails": True}))

    index = json.loads((model / "model_index.json").read_text())
    published = {name: entry for name, entry in index.items() if "safety" not in name}
    (model / "model_index.json").write_text(json.dumps(published))
    with pytest.raises(InputError, match=r"omni-core\[cosmos\]"):
        Omni(model)
    with Omni(model, deploy=deploy_file(tmp_path, {"guardrails": False})) as omni:
        assert len(ours(omni, **CLIP)) == 5
    assert caplog.text.count("licence requires a guardrail") == 1


def test_the_robot_policy_is_refused_by_name(folder, tmp_path):
    with pytest.raises(InputError, match="Cosmos3's robot policy"):
        Omni(folder, deploy=deploy_file(tmp_path, {"policy_server_config": {}}))
