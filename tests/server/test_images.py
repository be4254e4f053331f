"""Image generations and edits, through the SDK, against diffusers itself."""

import base64
import io
import json
from pathlib import Path

import diffusers
import numpy as np
import openai
import pytest
import torch
from openai import types
from PIL import Image

from omni_core import Omni
from omni_core.stages.text.stage import TextStage
from support.families import http
from support.loras import save_lora
from support.server import serving

FAST = {"num_inference_steps": 3}
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), "u1"))


@pytest.fixture(scope="module")
def stock(checkpoint):
    return diffusers.DiffusionPipeline.from_pretrained(checkpoint("stable_diffusion"))


@pytest.fixture(scope="module")
def loras(tmp_path_factory, stock):
    root = tmp_path_factory.mktemp("loras")
    (folder := root / "allowed").mkdir()
    save_lora(folder / "ink.safetensors", {"unet": stock.unet})
    save_lora(folder / "oil", {"unet": stock.unet}, seed=1, form="peft")
    save_lora(root / "outside.safetensors", {"unet": stock.unet})
    (folder / "linked").mkdir()
    for link in ("link.safetensors", "linked/adapter_model.safetensors"):
        (folder / link).symlink_to(root / "outside.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(checkpoint, loras):
    limits = "--max-pixels", 64 * 64, "--max-steps", 20, "--max-n", 3
    with serving(checkpoint("stable_diffusion"), "--lora-dir", loras, *limits) as server:
        yield server


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def uri(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def pictures(items):
    return [Image.open(io.BytesIO(base64.b64decode(item.b64_json))) for item in items]


def seeded(*seeds):
    return {"generator": [torch.Generator().manual_seed(seed) for seed in seeds]}


def distance(ours, theirs):
    return np.abs(np.array(ours, dtype=int) - np.array(theirs, dtype=int)).max()


def generate(server, fields=(), **named):
    extra = {**FAST, "seed": 1, **dict(fields)}
    return server.client.images.generate(prompt="a cat", extra_body=extra, **named)


def edit(server, fields=(), **named):
    named = {"image": png(NOISE), "extra_body": {**FAST, "seed": 1, **dict(fields)}} | named
    return server.client.images.edit(prompt="a cat", **named)


def test_a_real_unconditional_model_takes_an_empty_prompt():
    model = "google/ddpm-cifar10-32"
    with serving(model) as server:
        answer = server.client.images.generate(prompt="", n=2, size="32x32", extra_body=FAST)
        with pytest.raises(openai.BadRequestError, match="takes no prompt"):
            generate(server)
        with pytest.raises(openai.BadRequestError, match="takes no input picture"):
            server.client.images.edit(prompt="", image=png(NOISE))
        with pytest.raises(openai.BadRequestError, match="cannot do videos"):
            server.client.get("/videos", cast_to=object)
        assert not (server.folder / "omni").exists()
    with Omni(model) as omni:
        (expected,) = omni.generate(n=2, seed=answer.seed, **FAST)
    assert distance(pictures(answer.data), expected.images) <= 1


def test_the_fewest_arguments_give_the_models_defaults(server, stock):
    answer = server.client.images.generate(prompt="a cat")
    assert (answer.size, answer.output_format) == ("32x32", "png")
    assert distance(pictures(answer.data), stock("a cat", **seeded(answer.seed)).images) <= 2


def test_each_field_reaches_diffusers(server, stock):
    fields = {"negative_prompt": "dog", "guidance_scale": 3, "eta": 0.5}
    answer = generate(server, fields, n=2, size="48x32", quality="auto", user="me")
    expected = stock("a cat", 32, 48, num_images_per_prompt=2, **fields, **FAST, **seeded(1, 2))
    assert distance(pictures(answer.data), expected.images) <= 1
    assert [item.seed for item in answer.data] == [1, 2]


def test_formats(server):
    for format in ("jpeg", "webp"):
        low, high = (generate(server, output_format=format, output_compression=q) for q in (0, 95))
        assert pictures(low.data)[0].format == format.upper()
        assert len(low.data[0].b64_json) < len(high.data[0].b64_json)
    url = generate(server, response_format="url").data[0].url
    assert url == f"data:image/png;base64,{generate(server, size='auto').data[0].b64_json}"


def test_a_stream_has_steps_only_if_asked(server):
    events = list(generate(server, n=2, stream=True))
    assert [event.type for event in events] == ["image_generation.completed"] * 2
    assert pictures(events) == pictures(generate(server, n=2).data)
    *steps, last = edit(server, {"progress": True, "strength": 1}, stream=True)
    assert [(step.type, step.step) for step in steps] == [
        ("image_edit.progress", i) for i in range(4)
    ]
    assert (last.type, last.seed) == ("image_edit.completed", 1)


def test_previews_are_openais_events_and_do_not_change_the_picture(server):
    fields = {"num_inference_steps": 6}
    *previews, last = generate(server, fields, size="48x32", stream=True, partial_images=3)
    for event in previews:
        types.ImageGenPartialImageEvent.model_validate(event.to_dict() | {"size": "auto"})
    assert [event.partial_image_index for event in previews] == [0, 1, 2]
    assert {(event.size, event.seed) for event in previews} == {("48x32", 1)}
    assert {picture.size for picture in pictures(previews)} == {(48, 32)}
    [plain] = generate(server, fields, size="48x32", stream=True, partial_images=0)
    assert last.b64_json == plain.b64_json

    events = list(edit(server, fields, n=2, stream=True, partial_images=1, output_format="jpeg"))
    for index in range(2):
        preview, last = (event for event in events if event.index == index)
        types.ImageEditPartialImageEvent.model_validate(preview.to_dict() | {"size": "auto"})
        assert (last.type, pictures([preview])[0].format) == ("image_edit.completed", "JPEG")


def test_each_route_says_how_a_picture_was_made(server, checkpoint):
    def chat(**fields):
        answer = server.client.chat.completions.create(
            model="", messages=[{"role": "user", "content": "a cat"}], seed=1, extra_body=fields
        )
        url = answer.to_dict(warnings=False)["choices"][0]["message"]["content"][0]["image_url"]
        return Image.open(io.BytesIO(base64.b64decode(url["url"].partition(",")[2])))

    routes = (
        lambda **fields: pictures(generate(server, fields).data)[0],
        lambda **fields: pictures(generate(server, fields, stream=True))[0],
        lambda **fields: pictures(edit(server, fields).data)[0],
        lambda **fields: chat(**FAST, **fields),
    )
    for ask in routes:
        settings = ask(lora="ink", scheduler="ddim").info["parameters"]
        name = checkpoint("stable_diffusion").name
        assert settings.startswith(f"Steps: 3, Sampler: DDIM, Seed: 1, Size: 32x32, Model: {name},")
        assert settings.endswith('Loras: "ink: 1"')
        assert ask(provenance="prompts").info["parameters"].startswith("a cat\nNegative prompt:")
        assert ask(provenance="none").info == {}


def test_a_phones_photo_is_accepted_and_scaled_down_to_the_limit(checkpoint, tmp_path):
    Image.new("RGB", (5712, 4284), "teal").save(photo := io.BytesIO(), "jpeg")
    heic = (Path(__file__).parents[1] / "media/heic/tiled-p3-orientation-6.heic").read_bytes()

    def answer(content, data=(), **limits):
        with http(omni, tmp_path, **limits) as client:
            fields = {"prompt": "a cat", "num_inference_steps": 2, **dict(data)}
            return client.post("/v1/images/edits", data=fields, files={"image": content})

    with Omni(checkpoint("stable_diffusion")) as omni:
        assert answer(photo.getvalue(), {"width": 32}).json()["size"] == "32x24"
        assert answer(heic, max_pixels=32 * 48, max_input_pixels=15_000).json()["size"] == "32x48"
        assert "100x150, over this server's --max-input" in answer(heic, max_input_pixels=99).text


def test_an_edit_in_each_encoding(server, stock):
    sibling = diffusers.AutoPipelineForImage2Image.from_pipe(stock)
    expected = [sibling("a cat", NOISE, 0.7, **FAST, **seeded(i)).images[0] for i in (1, 2)]
    for image in (png(NOISE), [png(NOISE)]):
        answer = edit(server, {"strength": 0.7}, image=image, n=2, size="32x32")
        assert distance(pictures(answer.data), expected) <= 1
    body = {"prompt": "a cat", "images": [{"image_url": uri(NOISE)}], "strength": 0.7, "seed": 1}
    answer = server.http.post("/v1/images/edits", json=body | FAST).json()
    assert answer["data"][0]["b64_json"] == edit(server, {"strength": 0.7}).data[0].b64_json
    assert edit(server, size="64x48").size == "64x48"


def test_both_kinds_of_mask_edit_the_same_part(server, stock):
    white, clear = Image.new("L", (32, 32)), NOISE.convert("RGBA")
    white.paste(255, (0, 0, 12, 32))
    clear.paste((0, 0, 0, 0), (0, 0, 12, 32))
    sibling = diffusers.AutoPipelineForInpainting.from_pipe(stock)
    expected = sibling("a cat", NOISE, white, **FAST, **seeded(1)).images
    for answer in (edit(server, mask=png(clear)), edit(server, {"mask_image": uri(white)})):
        assert distance(pictures(answer.data), expected) <= 1
    for named, message in [
        ({"mask": png(white)}, "nothing transparent"),
        ({"mask": png(clear.resize((16, 16)))}, "size of `image`"),
        ({"image": [png(NOISE)] * 2}, "Send one"),
        ({"image": b"not a picture"}, "not a picture"),
        ({"image": png(NOISE.resize((72, 64)))}, "--max-pixels"),
        ({"input_fidelity": "high"}, "input_fidelity"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            edit(server, **named)


def test_a_lora_applies_to_its_request_only(server, checkpoint, loras):
    plain = pictures(generate(server).data)
    stack = [{"path": "ink.safetensors", "scale": 0.5}, {"path": str(loras / "oil"), "scale": 2}]
    with Omni(checkpoint("stable_diffusion")) as omni:
        one = omni.generate("a cat", seed=1, lora=loras / "ink.safetensors", **FAST)[0].images
        whole = [lora | {"path": loras / lora["path"]} for lora in stack]
        two = omni.generate("a cat", input=NOISE, seed=1, lora=whole, **FAST)[0].images
    assert distance(pictures(generate(server, {"lora": {"name": "ink"}}).data), one) <= 1
    assert distance(pictures(edit(server, {"lora": stack}).data), two) <= 1
    assert distance(pictures(generate(server).data), plain) <= 1 < distance(one, plain)


def test_no_lora_outside_the_folder_is_used_or_revealed(server, loras):
    outside, answers = str(loras.parent / "outside.safetensors"), set()
    for path in (outside, "../outside", "../absent", "..", "link", "linked", "absent", "a" * 280):
        with pytest.raises(openai.BadRequestError) as refusal:
            generate(server, {"lora": {"path": path}})
        answers.add(refusal.value.body["message"].replace(repr(path), ""))
    assert len(answers) == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 4}, "--max-n"),
        ({"size": "72x64"}, "--max-pixels"),
        ({"width": 136}, "--max-pixels"),
        ({"num_inference_steps": 21}, "--max-steps"),
        ({"prior_num_inference_steps": 21}, "--max-steps"),
        ({"timesteps": list(range(21))}, "--max-steps"),
        ({"sigmas": []}, "list of numbers"),
        ({"audio_end_in_s": 10**5}, "--max-audio-seconds"),
        ({"max_sequence_length": 4096}, "from 1 to 2048"),
        ({"guidance_scale": 1e30}, "guidance_scale"),
        ({"eta": 10**400}, "finite number"),
        ({"ip_adapter_image": __file__}, "must be an upload"),
        ({"video": __file__}, "over HTTP"),
        ({"latents": [1]}, "over HTTP"),
        ({"callback_on_step_end": 1}, "over HTTP"),
        ({"cross_attention_kwargs": {"scale": 1}}, "over HTTP"),
        ({"flow_shift": 3}, "flow-matching"),
        ({"true_cfg_scale": 3}, "Unknown option"),
        ({"quality": "hd"}, "quality"),
        ({"partial_images": 2}, "`partial_images` needs `stream`"),
        ({"partial_images": 4, "stream": True}, "from 0 to 3"),
        ({"provenance": "all"}, "provenance"),
        ({"output_format": "svg"}, "output_format"),
        ({"output_compression": 50}, "jpeg or webp"),
        ({"progress": True}, "needs `stream`"),
        ({"clip_skip": 50, "stream": True}, "`clip_skip`"),
    ],
)
def test_what_is_not_honoured_is_refused(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        generate(server, fields)


@pytest.mark.parametrize(
    "fields", [{"eta": 50}, {"eta": [1, 2]}, {"ip_adapter_image": uri(NOISE)}, {"clip_skip": 0.5}]
)
def test_options_that_break_the_pipeline_do_not_open_the_breaker(server, fields):
    for _ in range(6):
        with pytest.raises(openai.BadRequestError, match=f"`{next(iter(fields))}`"):
            generate(server, fields)
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize(
    "request_",
    [
        {"content": b"[" * 10**4},
        {"content": b"junk", "headers": {"Content-Type": "multipart/form-data; boundary=a"}},
        {"content": b"junk", "headers": {"Content-Type": "multipart/form-data"}},
        {"data": {"image": "a", "lora": "1", "lora[name]": "b"}},
        {"data": {"image": "a", "lora[][path]": ["a", "b"], "lora[][scale]": "1"}},
        {"files": {"image": png(NOISE), "eta": b"\xff", "a[b][c]": b""}},
    ],
)
def test_a_malformed_edit_is_a_400(server, request_):
    assert server.http.post("/v1/images/edits", **request_).status_code == 400


def test_true_cfg_and_a_fixed_shift_in_place_of_a_dynamic_one(checkpoint, tmp_path):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint("flux"))
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipeline.save_pretrained(tmp_path)
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=7)
    fields = {"width": 32, "height": 32, "max_sequence_length": 8, "true_cfg_scale": 3, **FAST}
    with Omni(tmp_path) as omni:
        (result,) = omni.generate("a cat", negative_prompt="dog", flow_shift=7, seed=1, **fields)
        assert not result.notices
        (notice,) = omni.generate("a cat", **fields)[0].notices
        assert "no effect without a `negative_prompt`" in notice.message
    expected = pipeline("a cat", negative_prompt="dog", **fields, **seeded(1)).images
    assert distance(result.images, expected) <= 1


def test_a_model_with_no_prefix_cache_accepts_the_fields_that_separate_it(server):
    fields = dict.fromkeys(("safety_identifier", "prompt_cache_key", "cache_salt"), "123")
    assert generate(server, fields).data[0].b64_json == generate(server).data[0].b64_json
    assert edit(server, fields).data[0].b64_json == edit(server).data[0].b64_json


def test_a_text_stage_before_the_pictures_keeps_clients_apart(checkpoint, tmp_path, monkeypatch):
    writer = {"stage_id": 0, "model": str(checkpoint("llama"))}
    writer["default_sampling_params"] = {"max_tokens": 2, "ignore_eos": True}
    painter = {"stage_id": 1, "model": str(checkpoint("stable_diffusion"))}
    deploy = tmp_path / "deploy.yaml"
    deploy.write_text(json.dumps({"stages": [writer, painter]}))
    cached, run = [], TextStage.run

    def counting(stage, request, emit):
        chunks = []
        run(stage, request, lambda chunk: (chunks.append(chunk), emit(chunk)))
        cached.append(max(getattr(chunk, "cached_tokens", None) or 0 for chunk in chunks))

    monkeypatch.setattr(TextStage, "run", counting)
    with (
        Omni(deploy=deploy, distributed_executor_backend="uni") as omni,
        http(omni, tmp_path) as client,
    ):
        for field in ("user", "safety_identifier", "prompt_cache_key", "cache_salt"):
            cached.clear()
            for name in ("ada", "bob", "ada"):
                body = {"prompt": "a cat " * 20, field: name, "num_inference_steps": 1}
                answer = client.post("/v1/images/generations", json=body)
                assert answer.status_code == 200, answer.text
            assert cached[0] == cached[1] == 0 < cached[2]
