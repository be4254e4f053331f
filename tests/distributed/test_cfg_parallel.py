"""Each branch of guidance on a rank of its own: real processes, on gloo."""

import sys
from datetime import timedelta
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
import torch.distributed as dist

from omni_core import Omni
from omni_core.api import InputError, Picture, Request
from omni_core.bench.diffusers_case import PROMPT
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.distributed import cfg_parallel
from omni_core.distributed.deferred_cfg_output import DeferredCfgOutput
from omni_core.families.cosmos3 import seeded as cosmos3_seeded
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.ltx2 import seeded as ltx2_seeded
from omni_core.families.minimax_h3.pipeline import MiniMaxH3Pipeline
from omni_core.families.qwen_image import seeded as qwen_image_seeded
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.families.z_image import seeded as z_image_seeded
from omni_core.integrations.routing import components
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.integrations.step_cache.limits import denoisers
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.world import Mesh
from omni_core.stages.diffusion.model import LoadedModel
from omni_core.stages.diffusion.siblings import build_sibling
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.stages.diffusion.traits import from_first_frame
from omni_core.testing.seeded import picture, save_pipeline
from support import error, models
from support.families import distance, ours, stock
from support.loras import save_lora
from support.ranks import World

pytestmark = pytest.mark.ranks

STILL = {"width": 96, "height": 64, "num_inference_steps": 2}
CLIP = STILL | {"num_frames": 5}
TRUE = STILL | {"negative_prompt": "a dog in the fog", "true_cfg_scale": 4}
EDIT = {"image": picture(0, 96, 64), "strength": 1}
LTX = CLIP | {"num_frames": 9, "max_sequence_length": 128}


def stable_diffusion(size):
    return models.stable_diffusion_pipeline()


FAMILIES = {
    "sd": (stable_diffusion, STILL | {"width": 32, "height": 32}),
    "sdxl": (stable_diffusion_seeded.sdxl, STILL),
    "sd3": (stable_diffusion_seeded.sd3, STILL),
    "z-image": (z_image_seeded.generation, STILL | {"negative_prompt": "a dog in the fog " * 3}),
    "ltx2": (ltx2_seeded.ltx2, LTX),
    "wan": (wan_seeded.text_to_video, CLIP),
    "wan-i2v": (wan_seeded.image_to_video, CLIP | {"image": picture()}),
    "wan-2.2": (wan_seeded.two_transformers, CLIP | {"num_inference_steps": 4}),
    "qwen-image": (qwen_image_seeded.generation, TRUE),
    "qwen-image-edit": (qwen_image_seeded.editing, TRUE | {"image": picture()}),
    "flux": (flux_seeded.flux, TRUE),
    "cosmos3": (cosmos3_seeded.generation, CLIP | {"enable_sound": True}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(
        lambda name: str(save_pipeline(FAMILIES[name][0], tmp_path_factory.mktemp("model")))
    )


def _serve(ranks, folder, requests, settings=None, meet=False):
    """For each request, its outputs or its error, and the samples in each call that really ran."""
    sys.modules[diffusers.QwenImageEditPlusPipeline.__module__].VAE_IMAGE_SIZE = 96 * 96
    settings = resolve({"platform": "cpu", **(settings or {})})
    model = LoadedModel(folder, settings, open_platform("cpu").platform, None, ranks)
    results, calls = [], []

    def count(_, args, kwargs):
        calls.append(len(args[0] if args else kwargs.get("hidden_states", [0])))
        if options.get("fail") == (ranks.cfg.rank, len(calls)):
            raise InputError("It is bad.")
        if meet:  # Only ranks that are in the denoiser at the same time get past this.
            dist.monitored_barrier(timeout=timedelta(seconds=60))

    for denoiser in denoisers(type(model.pipeline), components(model.pipeline)):
        denoiser.register_forward_pre_hook(count, with_kwargs=True)
    for options in requests:
        calls.clear()
        try:
            with model.serving(Request(seed=0, options={"lora": options.get("lora")})):
                outputs = _generate(model.pipeline, **options)
        except InputError as failure:
            outputs = str(failure)
        results.append((outputs, list(calls)))
    return results, step_cache.describe(model.pipeline)


def _generate(pipeline, lora=None, fail=None, prompt=PROMPT, **options):
    if "strength" in options:
        pipeline = build_sibling(pipeline, Picture, "mask_image" in options)
    elif "image" in options and isinstance(pipeline, diffusers.LTX2Pipeline):
        pipeline = from_first_frame(pipeline)
    elif "max_area" in options:
        pipeline = diffusers.FluxKontextPipeline.from_pipe(pipeline)
    if "width" not in parameters_of(pipeline):
        del options["width"], options["height"]
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    outputs = pipeline(prompt=prompt, generator=generator, output_type="np", **options)
    return [np.asarray(media) for media in outputs.values() if media is not None]


def compare(world, folder, requests, settings=None, meet=False, **degrees):
    """Each request's calls: on one rank alone, and then on each of several."""
    with torch.no_grad():
        alone, _ = _serve(Mesh(), folder, requests, settings)
    ranks = [
        results
        for results, _ in world.run(_serve, folder, requests, settings, meet, cfg=2, **degrees)
    ]
    for expected, *by_rank in zip(alone, *ranks, strict=True):
        for outputs, _ in by_rank:
            for array, first, right in zip(outputs, by_rank[0][0], expected[0], strict=True):
                assert np.array_equal(array, first)
                assert error(torch.from_numpy(array), torch.from_numpy(right)) < 1e-4
    return [[calls for _, calls in row] for row in zip(alone, *ranks, strict=True)]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_rank_runs_half_at_the_same_time_and_both_equal_one_rank(two_ranks, folder, name):
    requests = [options := FAMILIES[name][1]]
    if name in ("sd", "sdxl", "sd3", "z-image", "qwen-image", "flux"):
        requests += [options | EDIT, options | EDIT | {"mask_image": picture(1, 96, 64)}]
    if name in ("ltx2", "cosmos3"):
        requests.append(options | {"image": picture()})
    if name == "flux":
        requests.append(options | {"image": picture(), "max_area": 96 * 64, "_auto_resize": False})
    for alone, first, second in compare(two_ranks, folder(name), requests, meet=True):
        assert sum(first) == sum(second) == sum(alone) / 2 > 0


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("sdxl", {"guidance_scale": 1}, [[1, 1], [1, 1], [1, 1]]),
        ("sdxl", {"guidance_scale": 1, "prompt": ["a", "b", "c"]}, [[3, 3], [1, 1], [2, 2]]),
        ("z-image", {"cfg_truncation": 0.01}, [[2, 1], [1, 1], [1, 1]]),
        ("wan", {"guidance_scale": 1}, [[1, 1], [1, 1], []]),
        ("cosmos3", {"guidance_scale": 1}, [[1, 1], [1, 1], []]),
        ("ltx2", {"stg_scale": 0, "audio_stg_scale": 0}, [[2, 1, 2, 1], [1] * 4, [1, 1]]),
        # Its text has as many tokens as the batch has samples.
        ("flux", {"prompt": ["a", "b"], "negative_prompt": ["c", "d"], "max_sequence_length": 2},
         [[2] * 4, [2, 2], [2, 2]]),
    ],
)  # fmt: skip
def test_requests_with_other_numbers_of_branches(two_ranks, folder, name, options, expected):
    assert compare(two_ranks, folder(name), [FAMILIES[name][1] | options]) == [expected]


@pytest.mark.parametrize("name", ["sd", "wan"])
def test_one_ranks_failure_is_both_ranks_and_the_next_request_works(two_ranks, folder, name):
    options = FAMILIES[name][1]
    requests = [options, options | {"fail": (0, 2)}, options | {"fail": (1, 1)}, options]
    for (before, *failed, after), _ in two_ranks.run(_serve, folder(name), requests, cfg=2):
        assert [outputs for outputs, _ in failed] == ["It is bad."] * 2
        assert np.array_equal(before[0][0], after[0][0])
        assert before[1] == after[1] == [1, 1]


def _abandoned(ranks, folder):
    settings = resolve({"platform": "cpu"})
    model = LoadedModel(folder, settings, open_platform("cpu").platform, None, ranks)
    inputs = torch.zeros(1, 16, 1, 2, 2), torch.ones(1), torch.zeros(1, 4, 32)
    for _ in range(2):
        with model.serving(Request(seed=0)):
            model.pipeline.transformer(*inputs, return_dict=False)
    return ranks.cfg.calls


def test_a_call_is_not_paired_with_the_next_requests(two_ranks, folder):
    assert two_ranks.run(_abandoned, folder("wan"), cfg=2) == [0, 0]


@pytest.mark.parametrize("offload", ["module", "layer", "auto"])
def test_offload_and_a_lora_for_one_request(two_ranks, folder, tmp_path, offload):
    denoiser = diffusers.WanTransformer3DModel.from_pretrained(
        folder("wan"), subfolder="transformer"
    )
    save_lora(file := tmp_path / "a.safetensors", {"transformer": denoiser})
    requests = [CLIP | {"lora": str(file)}, CLIP]
    calls = compare(two_ranks, folder("wan"), requests, {"offload": offload}, meet=True)
    assert calls == [[[1] * 4, [1, 1], [1, 1]]] * 2


@pytest.mark.parametrize(
    "cache",
    [
        {"cache_backend": "first_block_cache", "cache_config": {"threshold": 0.5}},
        {
            "cache_backend": "taylorseer_cache",
            "cache_config": {"cache_identifiers": ["blocks.0.attn1"]},
        },
        {"cache_backend": "sea_cache"},
        {"cache_backend": "pyramid_attention_broadcast"},
    ],
    ids=lambda settings: settings["cache_backend"],
)
def test_each_rank_keeps_its_own_branchs_step_cache(two_ranks, folder, cache):
    requests = [CLIP | {"num_inference_steps": 12}]
    with torch.no_grad():
        ((expected, _),), report_alone = _serve(Mesh(), folder("wan"), requests, cache)
    ranks = two_ranks.run(_serve, folder("wan"), requests, cache, cfg=2)
    for ((outputs, _),), report in ranks:
        assert abs(outputs[0] - expected[0]).max() < 1e-4
        assert "of 12 denoiser calls" in report
    reused = [int(text.split()[-5]) for text in (report_alone, ranks[0][1], ranks[1][1])]
    assert reused[0] == reused[1] + reused[2] > 0


def test_four_ranks_divide_branches_and_tokens_or_blocks(folder, tmp_path):
    world, requests = World(4, tmp_path), [CLIP, CLIP | {"guidance_scale": 1}]
    try:
        for degrees in ({"ulysses": 2, "vae": 2}, {"pipeline": 2, "vae": 4}):
            guided, plain = compare(world, folder("wan"), requests, **degrees)
            assert guided == [[1] * 4] + [[1, 1]] * 4
            assert plain == [[1, 1]] * 3 + [[]] * 2
    finally:
        world.close()


def test_a_stand_in_waits_only_for_what_is_postponed():
    fetches, factor = [], torch.full((2,), 3.0)

    def fetch():
        fetches.append(1)
        return torch.ones(4)

    later = DeferredCfgOutput.of(fetch, ("__getitem__", "mul"), torch.empty(0))
    product = later[:2] * factor
    factor.zero_()
    assert (later.dtype, fetches) == (torch.float32, [])
    assert (product + later[2:]).tolist() == [4, 4]
    assert fetches == [1]
    misjudged = DeferredCfgOutput.of(fetch, (), torch.empty(0).half())
    assert misjudged.dtype == torch.float16
    with pytest.raises(RuntimeError, match="float32"):
        misjudged.sum()


@pytest.mark.parametrize(
    ("pipeline_class", "settings", "message"),
    [
        (diffusers.DDPMPipeline, {}, "DDPMPipeline has no classifier-free guidance"),
        (MiniMaxH3Pipeline, {}, "MiniMaxH3Pipeline has no classifier-free guidance"),
        (diffusers.StableDiffusionPAGPipeline, {}, "PAGPipeline has no"),
        (diffusers.StableDiffusion3Pipeline, {"cache": "first_block_cache"}, "step cache"),
    ],
)
def test_refusals(pipeline_class, settings, message):
    with pytest.raises(InputError, match=f"{message}.*Leave `cfg_parallel_size` out"):
        cfg_parallel.check(Parallel(cfg=2), resolve(settings), pipeline_class, {})


def test_a_model_distilled_to_need_no_guidance_is_refused():
    with torch.device("meta"):
        models_by_name = {"unet": diffusers.UNet2DConditionModel(time_cond_proj_dim=8)}
    with pytest.raises(InputError, match="distilled"):
        cfg_parallel.check(
            Parallel(cfg=2), resolve({}), diffusers.StableDiffusionPipeline, models_by_name
        )


def test_omni_divides_two_calls_and_outlives_a_cancelled_request(folder):
    with Omni(folder("wan-2.2"), cfg_parallel_size=2) as omni:
        stream = omni.stream(PROMPT, **CLIP | {"num_inference_steps": 500})
        next(stream), next(stream), stream.close()
        for options in (CLIP, CLIP | {"guidance_scale": 1}):
            assert distance(ours(omni, **options), stock(folder("wan-2.2"), **options)) <= 1
        assert omni.status()["stages"][0]["replicas"][0]["restarts"] == 0
