"""MiniMax-H3's recipes through `omni generate`, `omni plan` and the server's video routes."""

import json

import pytest
import torch

from omni_core import Omni
from omni_core.api import InputError
from omni_core.cli import main
from omni_core.families.minimax_h3 import seeded as minimax_h3_seeded
from omni_core.families.minimax_h3.seeded import adapter_tensors, save_adapter
from support import h3
from support.h3 import PROMPT
from support.server import serving

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = h3.SMALL | {"num_inference_steps": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return minimax_h3_seeded.save(tmp_path_factory.mktemp("h3"))


@pytest.fixture(scope="module")
def whole(folder):
    with Omni(folder, task_type="combined") as omni:
        yield lambda **options: omni.generate(PROMPT, seed=1, **SMALL | options)[0]


def test_the_a100_recipe_serves_an_mp4_with_module_offload(folder, tmp_path):
    dense = save_adapter(tmp_path / "dense.safetensors", adapter_tensors(folder))
    fields = {"prompt": PROMPT, "size": "96x64", "seed": 1101}
    with serving(folder, "--deploy", "fasth3-a100", "--lora-path", dense) as server:
        form = {name: (None, str(value)) for name, value in fields.items()}
        answer = server.http.post("/v1/videos/sync", files=form)
        assert answer.status_code == 200, answer.text
        assert h3.described(answer.content) == (96, 64, 107)
        effective = server.stages()[0]["effective"]
        usual = effective["default_sampling_params"]
        assert (effective["offload"], usual["width"], usual["height"]) == ("module", 672, 384)
        refused = server.http.post("/v1/videos", json={"prompt": "x", "num_inference_steps": 50})
        assert (refused.status_code, "exactly 4 steps" in refused.text) == (400, True)


def test_the_a100_recipe_never_runs_without_its_adapter(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="hf download"):
        Omni(folder, deploy="fasth3-a100")


def test_jobs_take_frames_and_references_through_three_stages(folder, whole, tmp_path):
    files = h3.save_references(tmp_path)
    picture, *others = ((file.name, file.read_bytes()) for file in files)
    first = h3.picture(1)
    first.save(tmp_path / "first.png")

    def job(uploads, **fields):
        data = {"prompt": PROMPT, "seed": 1, **SMALL, **fields}
        answer = server.http.post("/v1/videos", data=data, files=uploads)
        assert answer.status_code == 200, answer.text
        video = videos.poll(answer.json()["id"], poll_interval_ms=20)
        return videos.download_content(video.id).read()

    # The bytes depend on the number of threads, which an earlier test may have changed here.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(torch.get_num_threads()))
    flags = "--deploy", "minimax-h3-stages", "--task-type", "combined"
    with serving(folder, *flags, **threads) as server:
        videos = server.client.videos
        uploads = [("references", reference) for reference in (picture, *others)]
        assert job(uploads) == h3.mp4_of(whole(references=files), tmp_path)
        uploads = {"input_reference": (tmp_path / "first.png").read_bytes(), "last_image": picture}
        extra = json.dumps({"task": "fl2va", "audio_flow_shift": 2})
        wanted = whole(input=first, last_image=files[0], audio_flow_shift=2)
        assert job(uploads, extra_params=extra) == h3.mp4_of(wanted, tmp_path)

        brief = {"extra_body": {"num_inference_steps": 2}, "poll_interval_ms": 20}
        video = videos.create_and_poll(prompt=PROMPT, seconds="15", **brief)
        assert (video.status, video.size) == ("completed", "64x32")
        assert h3.described(videos.download_content(video.id).read()) == (64, 32, 362)
        for references in ([str(files[0])], ["data:video/mp4;base64,AAAA"], [7]):
            body = {"prompt": PROMPT, "references": references}
            assert server.http.post("/v1/videos", json=body).status_code == 400


def test_the_command_gives_pythons_bytes(folder, whole, tmp_path):
    files = h3.save_references(tmp_path)
    flags = ["--deploy", "minimax-h3", "--task-type", "ref2va", "--prompt", PROMPT, "--seed", 1]
    flags += ["--size", "64x32", "--frames", 22, "--steps", 3, "-o", tmp_path / "out.mp4"]
    assert main(["generate", *map(str, [folder, *flags]), *(f"--input={f}" for f in files)]) == 0
    assert (tmp_path / "out.mp4").read_bytes() == h3.mp4_of(whole(references=files), tmp_path)


def test_plan_sizes_each_stage(folder, capsys):
    flags = ["--deploy", "minimax-h3-stages", "--frames", "107", "--json", "--debug"]
    assert main(["plan", str(folder), *flags]) == 0
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert [stage["request"]["frames"] for stage in stages] == [107] * 3
    assert len({stage["weight_bytes"] for stage in stages}) == 3
