"""The diffusion stage with several requests at once."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image

from omni_core import Omni
from omni_core.api import Picture, Progress
from support import python
from support.runtime import eventually

OPTIONS = {"num_inference_steps": 3, "negative_prompt": "dog"}


@pytest.fixture(scope="module")
def omni(checkpoint):
    with Omni(checkpoint("stable_diffusion"), platform="cpu") as omni:
        yield omni


@pytest.fixture
def batches(omni):
    """How many samples each step had."""
    seen = []
    unet = omni._stage.pipeline.unet
    with unet.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]) // 2)):
        yield seen


@contextmanager
def gathering(omni, count):
    """Lets that many requests queue up before any runs."""
    batcher = omni._stage._batcher
    omni.generate("cat", num_inference_steps=1)  # Its thread starts.
    eventually(lambda: batcher._changed._waiters)
    take = batcher._take_batch
    with ThreadPoolExecutor(count + 1) as threads:
        batcher._take_batch = lambda: (
            eventually(lambda: len(batcher._waiting) == count) and restore()
        )

        def restore():
            del batcher._take_batch
            return take()

        omni.generate("cat", num_inference_steps=1)
        yield threads


def pixels(omni, prompt, seed, **changes):
    return np.asarray(omni.generate(prompt, seed=seed, **OPTIONS | changes)[0].images, int)


def test_alike_requests_share_a_batch_and_keep_their_own_pictures(omni, batches):
    asked = [
        ("cat", 1, {}),
        ("a dog", 1, {}),
        ("cat", 7, {"n": 2}),
        ("cat", 1, {"guidance_scale": 3}),
    ]
    alone = [pixels(omni, prompt, seed, **options) for prompt, seed, options in asked]
    with gathering(omni, 4) as threads:
        batches.clear()
        sent = [
            threads.submit(pixels, omni, prompt, seed, **options) for prompt, seed, options in asked
        ]
    assert batches == [5, 5, 5]  # The last has a batch of its own, which joins the first's calls.
    assert all(
        abs(future.result() - other).max() <= 1 for future, other in zip(sent, alone, strict=True)
    )
    assert abs(alone[0] - alone[1]).max() > 1


def test_a_long_prompt_that_arrives_with_a_short_one_does_not_change_it(omni):
    texts = ["a cat", "a " * 20 + "cat", "a " * 20 + "dog"]  # The tokenizer takes 16 words.
    alone = [pixels(omni, text, 1) for text in texts]
    with gathering(omni, 3) as threads:
        sent = [threads.submit(pixels, omni, text, 1) for text in texts]
    assert np.array_equal([future.result() for future in sent], alone)
    assert not np.array_equal(alone[1], alone[2])


def test_one_bad_request_in_a_batch_fails_alone(omni, monkeypatch):
    expected, encode = pixels(omni, "cat", 1), omni._stage.pipeline.encode_prompt

    def fussy(prompt, *args, **kwargs):
        assert "bad" not in prompt
        return encode(prompt, *args, **kwargs)

    monkeypatch.setattr(omni._stage.pipeline, "encode_prompt", fussy)
    with gathering(omni, 2) as threads:
        good, bad = (threads.submit(pixels, omni, prompt, 1) for prompt in ("cat", "bad"))
    assert isinstance(bad.exception(), AssertionError)
    assert np.array_equal(good.result(), expected)


@pytest.mark.parametrize("kind", [ValueError, RuntimeError])
def test_a_failed_batch_shows_no_client_anothers_prompt(omni, monkeypatch, kind):
    prompts, seen = ["first secret", "second secret"], []

    def quoting(prompt, *args, **kwargs):
        seen.append(prompt)
        if "secret" in str(prompt):
            raise kind(f"Cannot read {prompt}.")

    monkeypatch.setattr(omni._stage.pipeline, "check_inputs", quoting)
    with gathering(omni, 2) as threads:
        sent = [threads.submit(pixels, omni, prompt, 1) for prompt in prompts]
    assert prompts in seen or prompts[::-1] in seen
    for future, other in zip(sent, reversed(prompts), strict=True):
        told = "".join(traceback.format_exception(future.exception()))  # With all of its causes.
        assert "Cannot read" in told
        assert other not in told


def test_a_cancelled_member_leaves_and_the_others_finish(omni, batches):
    def leave():
        stream = omni.stream("cat", num_inference_steps=40)
        next(stream)
        stream.close()

    with gathering(omni, 2) as threads:
        threads.submit(leave)
        chunks = threads.submit(lambda: list(omni.stream("dog", num_inference_steps=40)))
    assert [c.step for c in chunks.result() if isinstance(c, Progress)] == list(range(41))
    assert isinstance(chunks.result()[-1], Picture)
    assert batches[-40:] == [2] * 40


@pytest.mark.parametrize(("part", "steps"), [("text_encoder", 0), ("unet", 1)])
def test_cancelling_while_queued_preprocessing_or_denoising(omni, batches, part, steps):
    reached, go = threading.Event(), threading.Event()

    def hold(*_):
        reached.set()
        go.wait()

    def begin(steps):
        call = omni._runtime.create_group(
            omni._runtime.prepare_prompts("cat", None, 1, 0, {"num_inference_steps": steps})[1]
        )
        call.start()
        return call

    with getattr(omni._stage.pipeline, part).register_forward_hook(hold):
        running = begin(50)
        reached.wait()
        queued = begin(60)
        eventually(lambda: omni._stage._batcher._waiting)
        queued.stop(KeyboardInterrupt())
        queued.ended.wait()
        running.stop(KeyboardInterrupt())
        go.set()
        running.ended.wait()
    assert len(batches) == steps
    assert len(pixels(omni, "cat", 0)) == 1


def test_a_worker_process_makes_the_same_picture(omni, checkpoint):
    with Omni(checkpoint("stable_diffusion"), distributed_executor_backend="mp") as worker:
        assert abs(pixels(worker, "cat", 3) - pixels(omni, "cat", 3)).max() <= 1


def test_an_input_picture_is_never_shared(omni):
    alone = pixels(omni, "cat", 1)
    with gathering(omni, 2) as threads:
        threads.submit(pixels, omni, "dog", 1, input=Image.new("RGB", (48, 48), "red"))
        eventually(lambda: omni._stage._batcher._waiting)
        plain = threads.submit(pixels, omni, "cat", 1)
    assert np.array_equal(plain.result(), alone)


def test_the_callers_autocast_follows_its_request(omni):
    seen = []
    with omni._stage.pipeline.unet.register_forward_hook(
        lambda *_: seen.append(torch.is_autocast_enabled("cpu"))
    ):
        with torch.autocast("cpu"):
            omni.generate("cat", num_inference_steps=1)
        omni.generate("cat", num_inference_steps=1)
    assert seen == [True, False]


def test_a_lone_model_has_no_breaker_and_survives_a_fork(checkpoint):
    source = f"""
import os, contextlib, torch
from omni_core import Omni
omni = Omni({str(checkpoint("stable_diffusion"))!r})
for _ in range(6):
    with contextlib.suppress(RuntimeError):
        omni.generate("cat", latents=torch.zeros(1, 3, 8, 8))
if not os.fork():
    print(len(omni.generate("cat", num_inference_steps=1)[0].images), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(source, OMP_NUM_THREADS="1") == "1\n"
