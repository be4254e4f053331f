"""No word of a prompt is dropped: some encoder reads its end, or the request is refused."""

from functools import cache

import diffusers
import numpy as np
import pytest
import torch

from omni_core import Omni
from omni_core.api import InputError, Progress
from omni_core.bench.diffusers_case import stock_output
from omni_core.families.cosmos3 import seeded as cosmos3_seeded
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.qwen_image import seeded as qwen_image_seeded
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.families.z_image import seeded as z_image_seeded
from omni_core.stages.diffusion.calling import call_pipeline
from omni_core.stages.diffusion.prompts import check_before_running, reading_whole, watch_tokenizers
from omni_core.testing import seeded
from support import models
from support.families import distance, http, ours
from support.server import serving

FAST = {"width": 32, "height": 32, "num_inference_steps": 2}
CLIP = FAST | {"num_frames": 1}


def stable_diffusion(size):
    encoder, tokenizer = seeded.clip_encoder()
    return diffusers.StableDiffusionPipeline(
        vae=seeded.image_vae(size),
        text_encoder=encoder,
        tokenizer=tokenizer,
        unet=models.conditional_unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def letters(count, letter="a"):
    """That many tokens for the seeded CLIP, and twice as many for the other tokenizers."""
    return " ".join([letter] * count)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda build: seeded.save_pipeline(build, tmp_path_factory.mktemp(build.__name__)))


@pytest.fixture(scope="module")
def sd(saved):
    with Omni(saved(stable_diffusion)) as omni:
        yield omni


def stock_from_chunks(folder, prompts, negatives):
    """What diffusers makes of the embeddings of chunks that are given by hand."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    common = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": True}
    with torch.no_grad():
        encoded = [
            pipeline.encode_prompt(prompt=prompt, negative_prompt=negative, **common)
            for prompt, negative in zip(prompts, negatives, strict=True)
        ]
    positive, negative, *pooled = zip(*encoded, strict=True)
    given = {"prompt_embeds": torch.cat(positive, 1)}
    given["negative_prompt_embeds"] = torch.cat(negative, 1)
    if pooled:
        given["pooled_prompt_embeds"] = pooled[0][0]
        given["negative_pooled_prompt_embeds"] = pooled[1][0]
    return stock_output(pipeline, None, 3, **given, **FAST)


@pytest.mark.parametrize("build", [stable_diffusion, stable_diffusion_seeded.sdxl])
def test_clip_reads_a_long_prompt_and_a_long_negative_prompt_in_chunks(build, saved):
    head, tail = letters(73), "zebra quick"  # "zebra" would straddle the first chunk's end.
    cases = [
        ({"prompt": f"{head} {tail}"}, [head, tail], [None, None]),
        ({"prompt": "cat", "negative_prompt": f"{head} {tail}"}, ["cat", ""], [head, tail]),
    ]
    with Omni(saved(build)) as omni:
        for asked, prompts, negatives in cases:
            made = ours(omni, **asked, **FAST)
            assert distance(made, stock_from_chunks(saved(build), prompts, negatives)) <= 1
            cut = {name: text.replace("quick", "") for name, text in asked.items()}
            assert distance(made, ours(omni, **cut, **FAST)) > 0


def test_a_long_prompt_without_spaces_reaches_image_to_image(sd):
    made = [ours(sd, prompt="ab" * 60 + end, input=seeded.picture(), **FAST) for end in "xy"]
    assert distance(*made) > 0


def test_a_short_prompt_is_unchanged_alone_and_beside_a_long_one(sd, saved):
    short, long = letters(75), f"{letters(90)} zebra"
    expected = [stock_from_chunks(saved(stable_diffusion), [short], [None])]
    expected.append(ours(sd, prompt=long, **FAST))
    alone = ours(sd, prompt=short, **FAST)
    together = sd.generate([short, long], seed=3, **FAST)
    assert distance(alone, expected[0]) <= 1
    assert np.array_equal(together[0].images[0], alone[0])
    assert distance(together[1].images, expected[1]) == 0


def test_chunks_have_a_limit(sd):
    with pytest.raises(InputError, match=r"2401 tokens.*only 2400"):
        sd.stream(letters(2401), **FAST)


@pytest.mark.parametrize("build", [flux_seeded.flux, stable_diffusion_seeded.sd3])
def test_a_second_encoder_that_reads_the_end_is_enough(build, saved):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(saved(build))
    with Omni(saved(build)) as omni:
        expected = stock_output(pipeline, letters(100), 3, **FAST)
        assert distance(ours(omni, prompt=letters(100), **FAST), expected) <= 1
        # This is past Stable Diffusion 3's default length, and within the one that it allows.
        expected = stock_output(pipeline, letters(200), 3, max_sequence_length=512, **FAST)
        assert distance(ours(omni, prompt=letters(200), **FAST), expected) <= 1
        steps = []
        with pytest.raises(InputError, match=r"`prompt` comes to 601 tokens.*only 512"):
            steps.extend(c for c in omni.stream(letters(300), **FAST) if isinstance(c, Progress))
        assert not steps


def test_a_prompt_that_only_clip_is_given_is_refused(saved):
    with Omni(saved(flux_seeded.flux)) as omni, pytest.raises(InputError, match="only 77"):
        ours(omni, prompt=letters(100), prompt_2="a cat", **FAST)


def test_wan_refuses_450_words_before_anything_runs(saved, tmp_path):
    long = letters(450, "q")
    with Omni(saved(wan_seeded.text_to_video)) as omni, http(omni, tmp_path) as client:
        with pytest.raises(InputError, match=r"`prompt` comes to 901 tokens.*only 512") as refusal:
            omni.stream(["a cat", long], **CLIP)
        assert "q q" not in str(refusal.value)
        with pytest.raises(InputError, match="`negative_prompt` comes to 901"):
            omni.stream("a cat", negative_prompt=long, **CLIP)
        answer = client.post("/v1/videos", json={"prompt": long, **CLIP})
        assert (answer.status_code, "901 tokens" in answer.text) == (400, True)
        assert ours(omni, prompt=letters(4), max_sequence_length=9, **CLIP)
        with pytest.raises(InputError, match=r"9 tokens.*only 8.*raise `max_sequence_length`"):
            ours(omni, prompt=letters(4), max_sequence_length=8, **CLIP)


def test_qwen_image_reads_past_its_default_length_and_refuses_past_its_longest(saved):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(saved(qwen_image_seeded.generation))
    long = f"{letters(256)} {letters(130, 'z')}"  # The seeded template adds about 160 tokens.
    expected = stock_output(pipeline, long, 3, max_sequence_length=1024, **FAST)
    assert distance(stock_output(pipeline, long, 3, **FAST), expected) > 1
    with Omni(saved(qwen_image_seeded.generation)) as omni:
        assert distance(ours(omni, prompt=long, **FAST), expected) <= 1
        with pytest.raises(InputError, match="only 1024"):
            omni.stream(letters(600), **FAST)


def test_z_image_refuses_what_its_template_leaves_no_room_for(saved):
    with (
        Omni(saved(z_image_seeded.generation)) as omni,
        pytest.raises(InputError, match="only 512"),
    ):
        omni.stream(letters(255), **FAST)


def test_a_model_that_cuts_nothing_takes_a_long_prompt(saved):
    with Omni(saved(cosmos3_seeded.generation)) as omni:
        assert ours(omni, prompt=letters(600), **CLIP)


def test_a_refusal_does_not_repeat_a_prompt_that_the_pipeline_quoted(sd, monkeypatch):
    def guardrail(prompt, *args, **kwargs):
        raise ValueError(f"The guardrail detected unsafe text in the prompt: {prompt}.")

    monkeypatch.setattr(sd._stage.pipeline, "check_inputs", guardrail)
    with pytest.raises(InputError, match="unsafe text") as refusal:
        ours(sd, prompt="my secret plan", **FAST)
    assert "secret" not in str(refusal.value)


def test_a_prompt_of_96_tokens_puts_no_word_in_the_servers_log(saved):
    # Flux's CLIP does cut the prompt, and diffusers then logs the words that were cut.
    with serving(saved(flux_seeded.flux)) as server:
        for head, status in [(letters(87), 200), (letters(300), 400)]:
            body = {"prompt": f"{head} zqxjkvw", **FAST}
            answer = server.http.post("/v1/images/generations", json=body)
            assert answer.status_code == status
        assert "zqxjkvw" not in server.log.replace(" ", "") + answer.text


def qwen_parts():
    components = qwen_image_seeded.editing(1).components
    return {name: components[name] for name in ("scheduler", "tokenizer", "processor")}


def test_longcat_refuses_a_prompt_whose_token_ids_it_would_slice():
    given = qwen_parts() | dict.fromkeys(("vae", "text_encoder", "transformer"))
    given["text_processor"] = given.pop("processor")
    pipeline, as_it_is = diffusers.LongCatImagePipeline(**given), {"enable_prompt_rewrite": False}
    fitting = f'{letters(253)} "cafe"'
    check_before_running(pipeline, {"prompt": fitting, **as_it_is})
    check_before_running(pipeline, {"prompt": letters(300)})  # Its rewriter reads all of it.
    for name, more in [("prompt", as_it_is), ("negative_prompt", {})]:
        arguments = {"prompt": "a cat", name: f"{fitting}!", **more}
        message = rf"`{name}` comes to 513 tokens.*only 512"
        with pytest.raises(InputError, match=message):
            check_before_running(pipeline, arguments)
        with pytest.raises(InputError, match=message):
            call_pipeline(pipeline, arguments, [0], print)


@pytest.mark.parametrize(
    ("kind", "method", "limit"),
    [
        ("QwenImageLayeredPipeline", "encode_prompt", 512),
        ("JoyImageEditPlusPipeline", "encode_prompt_multiple_images", 4096),
    ],
)
def test_embeddings_that_are_sliced_after_the_encoder_count_as_cut(kind, method, limit):
    given = qwen_parts() | dict.fromkeys(("vae", "transformer"))
    pipeline = getattr(diffusers, kind)(
        **given, text_encoder=qwen_image_seeded.generation(1).text_encoder
    )
    watch_tokenizers(pipeline)
    prompt = letters(limit // 2 + 1)
    with (
        pytest.raises(InputError, match=f"only {limit}"),
        reading_whole(pipeline, {"prompt": prompt}),
    ):
        getattr(pipeline, method)(prompt, device="cpu", max_sequence_length=limit)
