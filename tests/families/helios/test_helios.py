"""Helios's three checkpoints equal the stock pipelines, at any length and from any input."""

import base64
import json
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_core import Omni, explain
from omni_core.api import InputError, Progress, Video
from omni_core.bench.diffusers_case import PROMPT, stock_output
from omni_core.cli import main
from omni_core.families.helios import seeded
from omni_core.families.helios.block_noise import sample_block_noise
from omni_core.media.video import read_video, write_video
from omni_core.testing.seeded import picture, save_pipeline
from support.families import distance, http, ours, read_mp4, stock
from support.loras import save_lora

TINY = {"width": 16, "height": 16, "max_sequence_length": 16}
CLIP = TINY | {"num_frames": 33, "num_inference_steps": 2}
PYRAMID = TINY | {"width": 128, "height": 64, "num_frames": 33}
BY_LEVEL = "pyramid_num_inference_steps_list"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda build: save_pipeline(build, tmp_path_factory.mktemp(build.__name__)))


@pytest.fixture(scope="module")
def base(saved):
    with Omni(saved(seeded.base), deploy="helios", platform="cpu") as omni:
        yield omni


@pytest.fixture(scope="module")
def distilled(saved):
    with Omni(saved(seeded.distilled), platform="cpu") as omni:
        yield omni


@pytest.fixture
def stock_pyramid(monkeypatch):
    """Runs the stock pyramid even on a processor where its float32 Cholesky factorization fails.

    Only the factor's last entry fails, and it is then about zero, as it should be.
    """

    def run(folder, **options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.linalg, "cholesky", lambda x: torch.linalg.cholesky_ex(x).L)
            return stock(folder, **options)

    return run


def video_file(path, count):
    frames = [picture(seed, 16, 16) for seed in range(count)]
    write_video(Video(sample=0, frames=frames, fps=24), None, path)
    return path


def steps_of(omni, **options):
    chunks = list(omni.stream(PROMPT, seed=3, **options))
    progress = [(each.step, each.total) for each in chunks if isinstance(each, Progress)]
    (video,) = (chunk for chunk in chunks if isinstance(chunk, Video))
    return list(dict.fromkeys(progress)), video


def test_a_video_has_exactly_its_frames_and_they_equal_diffusers(base, saved):
    two_chunks = CLIP | {"num_frames": 66}
    expected = stock(saved(seeded.base), **two_chunks)
    assert len(expected) == 65  # diffusers drops the last frame.
    progress, video = steps_of(base, **two_chunks)
    assert (len(video.frames), video.fps) == (66, 24)
    assert distance(video.frames[:65], expected) <= 1
    assert progress == [(step, 4) for step in range(5)]
    assert distance(ours(base, **CLIP | {"num_frames": 2}), expected[:2]) <= 1
    assert distance(ours(base, prompt="blue sky", **CLIP), expected[:33]) > 1

    report = explain(base).partition("transformer: platform")[2].partition(": platform")[0]
    assert "cpu.attention" in report
    assert "cpu.rope" in report
    assert "not routed" not in report


def test_mid_shares_its_steps_among_the_levels(saved, stock_pyramid):
    expected = stock_pyramid(folder := saved(seeded.mid), **PYRAMID, **{BY_LEVEL: [2, 2, 3]})
    with Omni(folder, deploy="helios-mid", default_sampling_params={BY_LEVEL: [9] * 3}) as omni:
        assert distance(ours(omni, num_inference_steps=7, **PYRAMID), expected) <= 1
        with pytest.raises(InputError, match="`zero_steps` has no effect"):
            ours(omni, guidance_scale=1, zero_steps=2, **PYRAMID)


def test_distilled_has_its_makers_defaults_without_a_recipe(distilled, saved, stock_pyramid):
    options = PYRAMID | {"num_frames": 34}
    makers = {BY_LEVEL: [2, 2, 2], "guidance_scale": 1, "is_amplify_first_chunk": True}
    progress, video = steps_of(distilled, **options)
    expected = stock_pyramid(saved(seeded.distilled), **options, **makers)
    assert distance(video.frames, expected[:34]) <= 1
    assert progress == [(step, 18) for step in range(19)]  # The first chunk takes twice the steps.


def test_the_pyramids_noise_has_its_covariance_whatever_the_processor():
    generator = torch.Generator().manual_seed(0)
    noise = sample_block_noise(1 / 3, 1, 16, 9, 16, 24, (1, 2, 2), "cpu", generator)
    patches = torch.nn.functional.pixel_unshuffle(noise.view(-1, 1, 16, 24), 2)
    covariance = patches.transpose(0, 1).flatten(1).cov()
    assert torch.allclose(covariance, torch.eye(4) * 4 / 3 - 1 / 3, atol=0.05)


def test_it_starts_from_a_picture(base, saved, tmp_path):
    (given := picture(1, 32, 32)).save(tmp_path / "first.png")
    expected = stock(saved(seeded.base), input=given, **CLIP)
    assert distance(ours(base, input=tmp_path / "first.png", **CLIP), expected) <= 1
    assert distance(ours(base, **CLIP), expected) > 1


def test_it_continues_a_video_from_python_the_command_and_the_server(base, saved, tmp_path):
    folder, path = saved(seeded.base), video_file(tmp_path / "given.mp4", 40)
    frames = [Image.fromarray(frame) for frame in read_video(path, 24, 100)]
    expected = stock(folder, video=frames, **CLIP)
    assert distance(ours(base, input=path, **CLIP), expected) <= 1
    write_video(Video(sample=0, frames=expected, fps=24), None, tmp_path / "expected.mp4")
    encoded, *_ = read_mp4((tmp_path / "expected.mp4").read_bytes())

    command = ["generate", folder, "--prompt", PROMPT, "--seed", 3, "--input", path]
    command += ["--size", "16x16", "--frames", 33, "--steps", 2, "-o", tmp_path / "made.mp4"]
    assert main([*map(str, command), "--option", "max_sequence_length=16"]) == 0
    upload = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
    with http(base, tmp_path) as client:
        body = {"prompt": PROMPT, "seed": 3, "references": [upload], **CLIP}
        answer = client.post("/v1/videos/sync", json=body)
    assert answer.status_code == 200, answer.text
    for content in (answer.content, (tmp_path / "made.mp4").read_bytes()):
        made, fps, _, _ = read_mp4(content)
        assert (made.shape, fps) == (encoded.shape, 24)
        assert np.corrcoef(made.ravel(), encoded.ravel())[0, 1] > 0.95


def test_only_the_start_and_the_end_of_a_long_video_are_encoded(base, tmp_path, monkeypatch):
    path, seen = video_file(tmp_path / "long.mp4", 140), []

    def stop(video, **size):
        seen.extend(video)
        raise InputError("That is enough.")

    (stage,) = base._stages.values()
    monkeypatch.setattr(stage.pipeline.video_processor, "preprocess_video", stop)
    with pytest.raises(InputError, match="enough"):
        ours(base, input=path, **CLIP)
    assert np.array_equal(np.stack(seen), read_video(path, 24, 200)[[0, *range(41, 140)]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 80}, "multiples of 64"),
        ({"num_inference_steps": 2}, "at least 3"),
        ({BY_LEVEL: [2, 2]}, "must be 3 whole numbers"),
        ({BY_LEVEL: [2, 0, 2]}, "must be 3 whole numbers"),
        ({BY_LEVEL: [2, 2, 2], "num_inference_steps": 6}, "Give only one"),
        ({"flow_shift": 3}, "`flow_shift` cannot be set"),
        ({"sigmas": [1.0, 0.5]}, "`sigmas` cannot be set"),
        ({"history_sizes": [64, 2, 1]}, "`history_sizes` cannot be set"),
        ({"keep_first_frame": False}, "`keep_first_frame` cannot be set"),
        ({"use_zero_init": True}, "only for Helios Mid"),
        ({"negative_prompt": "blur"}, "negative prompt has no effect"),
        ({"input": picture(), "references": [b""]}, "one picture or one video"),
    ],
)
def test_what_would_be_ignored_or_rounded_is_refused(distilled, options, message):
    with pytest.raises(InputError, match=message):
        ours(distilled, **PYRAMID | options)


def test_a_short_video_is_refused(base, tmp_path):
    with pytest.raises(InputError, match="this one is shorter"):
        ours(base, input=video_file(tmp_path / "short.mp4", 32), **CLIP)


def test_the_server_limits_the_sum_of_the_steps_and_counts_seconds_exactly(
    distilled, base, tmp_path
):
    with http(distilled, tmp_path, max_steps=5) as client:
        answer = client.post("/v1/videos/sync", json={"prompt": PROMPT, BY_LEVEL: [2, 2, 2]})
        assert (answer.status_code, "max-steps" in answer.text) == (400, True), answer.text
    with http(base, tmp_path) as client:
        body = {"prompt": PROMPT, "seconds": 1, "num_inference_steps": 1, **TINY}
        assert len(read_mp4(client.post("/v1/videos/sync", json=body).content)[0]) == 24


def test_memory_is_planned_for_one_chunk(saved, capsys):
    def peak(frames):
        assert main(["plan", str(saved(seeded.base)), "--frames", frames, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["expected_peak_bytes"]

    assert peak("1452") == peak("33") == peak("1")


def test_offload_tiling_and_quantization(base, saved):
    folder, options = saved(seeded.base), CLIP | {"num_frames": 34, "guidance_scale": 1}
    made = []
    for offload in ("none", "module", "layer"):
        with Omni(
            folder, offload=offload, quantization="int8", vae_tiling=offload != "none"
        ) as omni:
            made.append(ours(omni, **options))
    assert max(distance(made[1], made[0]), distance(made[2], made[0])) <= 1
    assert 0 < distance(made[0], ours(base, **options)) < 20


def test_a_lora_with_wans_layer_names(base, saved, tmp_path):
    from safetensors.torch import load_file, save_file

    pipeline, path = (
        diffusers.HeliosPipeline.from_pretrained(saved(seeded.base)),
        tmp_path / "a.safetensors",
    )
    blocks = torch.nn.ModuleDict({"blocks": pipeline.transformer.blocks})
    for key, delta in save_lora(path, {"transformer": blocks})["transformer"].items():
        blocks.get_parameter(key).add_(delta)
    names = {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": ""}
    names |= {"net.0.proj": "0", "net.2": "2"}
    tensors = load_file(path)
    for stock_name, original in names.items():
        tensors = {key.replace(stock_name, original): value for key, value in tensors.items()}
    save_file(tensors, tmp_path / "wan.safetensors")
    made = ours(base, lora=tmp_path / "wan.safetensors", **CLIP)
    assert distance(made, stock_output(pipeline, PROMPT, 3, **CLIP)) <= 1
    assert distance(made, ours(base, **CLIP)) > 1


def test_a_step_cache_starts_anew_with_each_chunk(saved):
    folder = saved(seeded.base)
    with pytest.raises(InputError, match="first_block_cache cannot be used"):
        Omni(folder, cache="first_block_cache")
    config = {"disable_cache_before_step": 2, "cache_identifiers": ["blocks.[0-9]+.attn1"]}
    options = CLIP | {"num_frames": 34, "num_inference_steps": 3, "guidance_scale": 1}
    with Omni(folder, cache_backend="taylorseer_cache", cache_config=config) as omni:
        ours(omni, **options)
        assert "reused earlier work in 2 of 6 denoiser calls" in explain(omni)


def forty_blocks(size):
    """diffusers' plan for Ulysses names each of the real model's blocks."""
    pipeline = seeded.base(size)
    pipeline.transformer = seeded.transformer(size, num_layers=40, ffn_dim=32)
    return pipeline


@pytest.mark.parametrize(
    ("build", "degree", "options"),
    [
        (forty_blocks, "ulysses_degree", CLIP | {"input": picture(1, 16, 16), "guidance_scale": 1}),
        (seeded.mid, "cfg_parallel_size", PYRAMID | {"num_inference_steps": 6}),
        (seeded.base, "pipeline_parallel_size", CLIP | {"num_frames": 34}),
    ],
)
def test_two_ranks_equal_one(saved, build, degree, options):
    made = []
    for ranks in (1, 2):
        with Omni(saved(build), **{degree: ranks}) as omni:
            made.append(ours(omni, **options))
    assert distance(*made) <= 1


def test_ulysses_refuses_a_checkpoint_that_amplifies_its_history(tmp_path, capsys):
    def amplifying(size):
        pipeline = seeded.base(size)
        pipeline.transformer = seeded.transformer(
            size, num_layers=40, ffn_dim=32, is_amplify_history=True
        )
        return pipeline

    folder = save_pipeline(amplifying, tmp_path)
    main(["plan", str(folder), "--ulysses-degree", "2"])
    assert "is_amplify_history" in "".join(capsys.readouterr())
    options = CLIP | {"num_inference_steps": 1, "guidance_scale": 1}
    with Omni(folder) as omni:
        assert distance(ours(omni, **options), stock(folder, **options)) <= 1
