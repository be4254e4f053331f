"""What the diffusion stage records of each sample, and what `omni generate` writes of it."""

import io

import av
import diffusers
import pytest
from PIL import Image

from omni_core import Omni
from omni_core.api import Provenance
from support.command import generate
from support.families import http, pictures_in
from support.loras import save_lora
from support.runtime import eventually


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("stable_diffusion")


@pytest.fixture(scope="module")
def omni(folder):
    with Omni(folder, components={"vae": folder / "vae"}) as omni:
        yield omni


def test_each_sample_of_a_batch_has_its_own_seed_and_prompt(omni, folder, tmp_path):
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder / "unet")
    save_lora(lora := tmp_path / "ink.safetensors", {"unet": unet})
    options = {"num_inference_steps": 2, "scheduler": "dpm++", "negative_prompt": "fog", "eta": 0.5}
    results = omni.generate(["a cat", "a dog"], n=2, seed=5, lora=lora, **options)
    assert [record for result in results for record in result.provenance] == [
        Provenance(
            model=folder.name,
            seed=seed,
            steps=2,
            sampler="DPM++ 2M",
            options={"guidance_scale": 7.5, "eta": 0.5},
            loras=(("ink", 1.0),),
            components={"vae": "vae"},
            prompts={"prompt": prompt, "negative_prompt": "fog"},
        )
        for prompt in ("a cat", "a dog")
        for seed in (5, 6)
    ]


def test_the_steps_are_those_that_give_the_same_picture_again(omni):
    start = Image.new("RGB", (32, 32), "teal")
    [edited] = omni.generate("a cat", input=start, num_inference_steps=4, strength=0.5)
    assert (edited.provenance[0].steps, edited.provenance[0].options["strength"]) == (4, 0.5)
    [listed] = omni.generate("a cat", scheduler="ddpm", timesteps=[900, 500, 100])
    assert listed.provenance[0].steps == 3


def test_the_command_writes_prompts_only_on_request_and_saves_no_preview(folder, tmp_path):
    def texts(name, *flags):
        request = "--prompt", "a cat", "--steps", 3, "--seed", 42
        assert generate(folder, *request, "-o", tmp_path / name, *flags) == 0
        return [
            Image.open(path).info.get("parameters") for path in sorted(tmp_path.glob(f"{name}/*"))
        ]

    sheet, first, second = texts("usual", "-n", 2, "--option", "partial_images=1")
    assert sheet is None
    assert f"Seed: 42, Size: 32x32, Model: {folder.name}," in first
    assert second == first.replace("Seed: 42", "Seed: 43")
    assert texts("full", "--provenance", "prompts") == [f"a cat\nNegative prompt: \n{first}"]


def test_a_client_learns_nothing_that_the_operator_added(folder, tmp_path):
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder / "unet")
    save_lora(lora := tmp_path / "house-style.safetensors", {"unet": unet})
    settings = {"lora": lora, "components": {"vae": folder / "vae"}}
    settings["default_sampling_params"] = {"negative_prompt": "rivals"}
    body = {"prompt": "a cat", "seed": 1, "num_inference_steps": 1, "provenance": "prompts"}
    serving = {"served_model_name": ("painter",), "lora_dir": str(tmp_path)}
    with Omni(folder, **settings) as omni, http(omni, tmp_path, **serving) as client:
        usual, styled = (
            pictures_in(client.post("/v1/images/generations", json=body | more))[0].info
            for more in ({}, {"lora": "house-style"})
        )
    assert usual["parameters"].startswith("a cat\nNegative prompt: \nSteps: 1")
    assert usual["parameters"].endswith("Model: painter, CFG scale: 7.5")
    assert styled["parameters"] == usual["parameters"] + ', Loras: "house-style: 1"'


def test_a_video_says_how_it_was_made_whether_or_not_it_is_a_job(checkpoint, tmp_path):
    body = {"prompt": "a cat", "seed": 42, "size": "32x16", "num_frames": 5}
    body |= {"num_inference_steps": 2, "max_sequence_length": 8}

    def comment(answer):
        with av.open(io.BytesIO(answer.content)) as container:
            return container.metadata.get("comment")

    with Omni(checkpoint("wan")) as omni, http(omni, tmp_path) as client:
        usual = comment(client.post("/v1/videos/sync", json=body))
        assert usual.startswith("Steps: 2, Sampler: ")
        assert f"Seed: 42, Size: 32x16, Model: {checkpoint('wan').name}," in usual
        assert comment(client.post("/v1/videos/sync", json=body | {"provenance": "none"})) is None
        job = client.post("/v1/videos", json=body | {"provenance": "prompts"}).json()
        eventually(lambda: client.get(f"/v1/videos/{job['id']}").json()["status"] == "completed")
        stored = comment(client.get(f"/v1/videos/{job['id']}/content"))
        assert stored == f"a cat\nNegative prompt: \n{usual}"
