"""What the diffusion stage hands back: never a silent black picture, and each batch on time."""

import gc
import math
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from omni_core import Omni
from omni_core.api import Notice, OmniError, Picture, Progress
from omni_core.cli import main
from omni_core.testing.seeded import ENCODER
from support import models
from support.families import http
from support.runtime import eventually

FAST = {"num_inference_steps": 2}
CLIP = FAST | {"width": 16, "height": 16, "num_frames": 5, "max_sequence_length": 8}


@pytest.mark.parametrize(
    ("name", "layer", "prompt", "options", "settings"),
    [
        ("stable_diffusion", "vae.decoder", "a cat", FAST, {}),
        ("wan", "vae.decoder", "a cat", CLIP, {}),
        ("wan", "vae.decoder", "a cat", CLIP, {"vae_tiling": True}),
        ("dit", "vae.decoder", None, FAST | {"class_labels": 1}, {}),
        ("ddpm", "unet", None, FAST, {}),
    ],
)
def test_an_infinite_output_is_an_error(name, layer, prompt, options, settings, tmp_path):
    torch.manual_seed(0)
    pipeline = getattr(models, f"{name}_pipeline")()
    network = torch.nn.ModuleDict(
        {key: part for key, part in pipeline.components.items() if key in ("vae", "unet")}
    ).get_submodule(layer)
    network.conv_out.bias.data.fill_(-math.inf)
    pipeline.save_pretrained(tmp_path)
    with Omni(tmp_path, **settings) as omni, pytest.raises(OmniError, match="NaNs or infinities"):
        omni.generate(prompt, seed=0, **options)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """Stable Diffusion with a real safety checker, whose thresholds flag every picture."""
    torch.manual_seed(0)
    vision = {**ENCODER, "image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=ENCODER, vision_config=vision, projection_dim=8)
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.data.fill_(-2)
    extractor = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    parts = models.stable_diffusion_pipeline().components
    parts |= {"safety_checker": checker, "feature_extractor": extractor}
    diffusers.StableDiffusionPipeline(**parts).save_pretrained(
        tmp_path_factory.getbasetemp() / "sd"
    )
    return tmp_path_factory.getbasetemp() / "sd"


def test_a_flagged_picture_comes_with_a_notice(checked, tmp_path, capsys):
    with Omni(checked) as omni, http(omni, tmp_path) as client:
        chunks = omni.stream("a cat", n=2, seed=7, **FAST)
        *notices, first, second = (c for c in chunks if isinstance(c, Notice | Picture))
        assert not np.any([first.image, second.image])
        assert [notice.code for notice in notices] == ["content_flagged"] * 2
        assert "seed 7" in notices[0].message
        assert "seed 8" in notices[1].message

        body = {"prompt": "a cat", **FAST}
        answer = client.post("/v1/images/generations", json=body).json()
        assert [notice["code"] for notice in answer["notices"]] == ["content_flagged"]
        events = client.post("/v1/images/generations", json=body | {"stream": True})
        assert "content_flagged" in events.text

        omni._stage.pipeline.safety_checker.concept_embeds_weights.data.fill_(2)
        assert "notices" not in client.post("/v1/images/generations", json=body).json()
    capsys.readouterr()
    main(["generate", str(checked), "--prompt", "a cat", "--steps", "2", "-o", str(tmp_path)])
    assert "safety checker flagged" in capsys.readouterr().err


def open_on_a_full_disk(**options):
    return Path("/dev/full").open("w+b")


def test_a_full_disk_in_a_video_decode_ends_cleanly(checkpoint, monkeypatch):
    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    with Omni(checkpoint("wan"), vae_tiling=True) as omni:
        with monkeypatch.context() as patch:
            patch.setattr("tempfile.TemporaryFile", open_on_a_full_disk)
            with pytest.raises(OmniError, match=r"No space left on device.*TMPDIR"):
                omni.generate("a cat", **CLIP)
        assert len(omni.generate("a cat", **CLIP)[0].video.frames) == 5
    gc.collect()
    assert not unraisable


def test_many_samples_arrive_by_the_batch_and_let_a_short_request_through(checkpoint):
    with Omni(checkpoint("ddpm")) as omni:
        batcher, batches, short = omni._stage._batcher, [], []

        def record(_, inputs):
            batches.append(len(inputs[0]))
            if len(batches) == 1:  # The short request arrives during the first batch.
                options = {"num_inference_steps": 1}
                _, request = omni._runtime.prepare_prompts(None, None, 1, 0, options)
                short.append(omni._runtime.create_group(request))
                short[0].start()
                eventually(lambda: batcher._waiting)

        with omni._stage.pipeline.unet.register_forward_pre_hook(record):
            chunks = list(omni.stream(n=20, seed=5, **FAST))
        assert batches == [16, 1, 16, 4, 4]
        steps = [(c.step, c.total) for c in chunks if isinstance(c, Progress)]
        assert steps == [(step, 4) for step in (0, 1, 2, 2, 3, 4)]
        pictures = [chunk for chunk in chunks if isinstance(chunk, Picture)]
        assert [chunk.sample for chunk in pictures] == list(range(20))
        assert isinstance(chunks[chunks.index(pictures[15]) + 1], Progress)
        (alone,) = omni.generate(seed=5 + 19, **FAST)[0].images
        assert abs(np.asarray(alone, int) - np.asarray(pictures[19].image)).max() <= 1
