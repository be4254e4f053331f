"""Requests that arrive while another is being denoised."""

import diffusers
import pytest
import torch
from PIL import Image

from omni_core import Omni
from omni_core.api import OmniError, Progress
from omni_core.stages.diffusion.batcher import Batcher
from omni_core.stages.diffusion.joining import allows_joining
from support import models
from support.joining import arriving, assert_as_if_alone, denoiser_of, pixels
from support.loras import save_lora


def ask(steps, seed=0, prompt="a cat", **options):
    return {"prompt": prompt, "seed": seed, "num_inference_steps": steps, **options}


@pytest.fixture(scope="module")
def omni(checkpoint):
    with Omni(checkpoint("stable_diffusion"), platform="cpu") as omni:
        yield omni


def test_a_request_joins_the_calls_of_a_running_one(omni):
    requests = [ask(12), ask(3, 1, "a dog", guidance_scale=3, scheduler="ddpm")]
    futures, rows = arriving(omni, *requests)
    assert rows == [2, 2, 4, 4, 4, *[2] * 7]  # Guidance gives each sample two rows.
    assert_as_if_alone(omni, requests, futures)


def test_the_first_may_end_before_those_that_joined_it(omni):
    photo = Image.new("RGB", omni.generate(**ask(1))[0].images[0].size, "red")
    requests = [ask(4), ask(5, 1, n=2), ask(8, 2, input=photo, strength=0.5)]
    futures, rows = arriving(omni, *requests)
    assert rows == [2, 2, 8, 8, 6, 6, 4]
    assert_as_if_alone(omni, requests, futures)


def test_a_listed_schedule_overtakes_a_full_batch_whose_size_is_left_out(omni):
    listed = {"prompt": "a dog", "seed": 1, "scheduler": "ddpm", "timesteps": [900, 100]}
    _, rows = arriving(omni, ask(8, n=16), listed | {"width": 32, "height": 32})
    assert rows == [32, 32, 2, 2, *[32] * 6]


def test_a_failure_of_the_batchers_own_thread_ends_every_request(omni, monkeypatch):
    threads = [Batcher._idle_thread]

    def first_thread_only(batcher):
        if not threads:
            raise RuntimeError("can't start new thread")
        return threads.pop()(batcher)

    with monkeypatch.context() as patch:
        patch.setattr(Batcher, "_idle_thread", first_thread_only)
        futures, _ = arriving(omni, ask(8), ask(2, 1))
    assert all("can't start new thread" in str(future.exception()) for future in futures)
    pixels(omni, ask(1))


def test_closing_ends_the_requests_that_are_paused():
    omni = Omni(models.stable_diffusion_pipeline())

    def run(omni, request):
        if request["seed"] < 2:
            return pixels(omni, request)
        next(x for x in omni.stream(**request) if isinstance(x, Progress) and x.step)
        return omni.close()

    futures, rows = arriving(omni, ask(900), ask(900, 1), ask(9, 2), run=run)
    assert [type(future.exception()) for future in futures] == [OmniError, OmniError, type(None)]
    assert len(rows) < 900


def test_calls_that_differ_in_more_than_their_rows_take_turns(omni):
    # Euler's timesteps are floats, and a prompt in two chunks has twice the tokens.
    requests = [ask(6), ask(2, 1, scheduler="euler-a"), ask(3, 2, "a " * 20 + "dog")]
    futures, rows = arriving(omni, *requests)
    assert rows == [2] * 11
    assert_as_if_alone(omni, requests, futures)


def test_a_short_request_does_not_carry_a_large_batch_of_long_ones(omni):
    _, rows = arriving(omni, ask(8, n=3), ask(2, 1))
    assert rows == [6, 6, 2, 2, *[6] * 6]


def test_other_sizes_and_loras_wait_and_a_failure_leaves_the_lora_fused(omni, tmp_path):
    save_lora(tmp_path / "style.safetensors", {"unet": denoiser_of(omni)})
    styled = {"lora": str(tmp_path / "style.safetensors")}
    requests = [ask(4, **styled), ask(1), ask(1, width=48, height=48, **styled)]
    futures, rows = arriving(omni, *requests)
    assert rows == [2] * 6
    assert_as_if_alone(omni, requests, futures)

    def leave_early(omni, request):
        if request["seed"]:
            return pixels(omni, request)
        return next(x for x in omni.stream(**request) if isinstance(x, Progress) and x.step == 3)

    joiner = ask(30, 1, **styled)
    futures, rows = arriving(omni, ask(30, **styled), joiner, run=leave_early)
    assert (rows[2], rows[-1]) == (4, 2)
    assert_as_if_alone(omni, [joiner], futures[1:])


def test_a_call_that_runs_out_of_memory_in_company_runs_again_alone(omni):
    failures = []

    def run_out(_, args):
        is_joiners = len(args[0]) > 2
        if is_joiners and len(failures) < 2:  # The merged call fails, and then the joiner's own.
            failures.append(len(args[0]))
            raise torch.OutOfMemoryError("no room")

    requests = [ask(5), ask(2, 1, n=2)]
    with denoiser_of(omni).register_forward_pre_hook(run_out):
        futures, rows = arriving(omni, *requests)
    assert failures == [6, 4]
    assert rows == [2] * 5 + [4] * 2
    assert_as_if_alone(omni, requests, futures)


def test_a_short_request_overtakes_where_calls_cannot_merge_and_an_equal_one_waits(checkpoint):
    clip = {"width": 16, "height": 16, "num_frames": 5, "guidance_scale": 1.0}
    requests = [ask(8, **clip), ask(8, 1, **clip), ask(5, 2, "a dog", **clip)]
    steps = []

    def note(_, args, kwargs):
        steps.append(round(float(kwargs["timestep"].max())))

    with Omni(checkpoint("wan"), vae_tiling=True) as omni:
        with denoiser_of(omni).register_forward_pre_hook(note, with_kwargs=True):
            futures, _ = arriving(omni, *requests)
        assert_as_if_alone(omni, requests, futures)
    long = steps[-8:]
    short = [step for step in steps[2:8] if step != long[2]]
    # The oldest has every fifth turn.
    assert steps == [*long[:2], *short[:4], long[2], short[4], *long[3:], *long]


def test_a_pipeline_that_changes_its_denoiser_has_it_to_itself():
    plain = models.stable_diffusion_pipeline()
    assert allows_joining(plain)
    perturbed = diffusers.StableDiffusionPAGPipeline.from_pipe(plain, pag_applied_layers="mid")
    with Omni(perturbed) as omni:
        requests = [ask(4, pag_scale=3.0), ask(1, pag_scale=0.0)]
        futures, rows = arriving(omni, *requests)
        assert rows == [3, 3, 3, 3, 2]
        assert_as_if_alone(omni, requests, futures)
