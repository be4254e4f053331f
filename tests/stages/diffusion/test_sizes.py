"""No picture is stretched: its shape is kept, or it is cropped to the size that was asked for."""

from functools import cache

import diffusers
import numpy as np
import pytest
from PIL import Image

from omni_core import Omni
from omni_core.api import Request
from omni_core.bench.diffusers_case import PROMPT
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.qwen_image import seeded as qwen_image_seeded
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.stages.diffusion.arguments import pipeline_call
from omni_core.testing import seeded
from omni_core.testing.seeded import picture
from support.families import distance, http, ours, pictures_in, png, stock

FAST = {"num_inference_steps": 2}
INPAINT = diffusers.AutoPipelineForInpainting


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda build: seeded.save_pipeline(build, tmp_path_factory.mktemp(build.__name__)))


@pytest.fixture(scope="module")
def sdxl(saved):
    """Its own size is 64x64, and its sides are multiples of 8."""
    with Omni(saved(stable_diffusion_seeded.sdxl)) as omni:
        yield omni


def left_third(size, mode="L", background=0, stroke=255):
    mask = Image.new(mode, size, background)
    mask.paste(stroke, (0, 0, size[0] // 3, size[1]))
    return mask


def arguments_for(pipeline, given, **options):
    request = Request(seed=0, prompt="a cat", input=given, options=options)
    return pipeline_call(pipeline, request).arguments


def test_image_to_image_keeps_each_pixel_in_its_place(sdxl, saved):
    given = picture(0, 100, 75)
    padded = Image.fromarray(np.pad(given, [(0, 5), (0, 4), (0, 0)], mode="edge"))
    kind = diffusers.AutoPipelineForImage2Image
    (whole,) = stock(
        saved(stable_diffusion_seeded.sdxl), kind=kind, input=padded, strength=0.5, **FAST
    )
    assert (
        distance(ours(sdxl, input=given, strength=0.5, **FAST), [whole.crop((0, 0, 100, 75))]) <= 1
    )


def test_inpainting_keeps_the_pictures_size(sdxl, saved):
    options = {"input": picture(0, 96, 64), "mask_image": left_third((96, 64)), **FAST}
    expected = stock(
        saved(stable_diffusion_seeded.sdxl), kind=INPAINT, width=96, height=64, **options
    )
    assert distance(ours(sdxl, **options), expected) <= 1


def test_another_shape_crops_the_picture_and_its_mask_alike(sdxl, saved):
    given, mask = picture(0, 96, 64), left_third((96, 64))
    middle, options = (16, 0, 80, 64), {"width": 64, "height": 64, **FAST}
    cropped = {"input": given.crop(middle), "mask_image": mask.crop(middle)}
    expected = stock(saved(stable_diffusion_seeded.sdxl), kind=INPAINT, **cropped, **options)
    assert distance(ours(sdxl, input=given, mask_image=mask, **options), expected) <= 1
    plain = [ours(sdxl, input=each, strength=1, **options) for each in (given, cropped["input"])]
    assert distance(*plain) == 0


def test_a_mask_of_another_shape_still_covers_its_whole_picture(sdxl):
    pipeline = INPAINT.from_pipe(sdxl._stage.pipeline)
    arguments = arguments_for(pipeline, picture(0, 48, 96), mask_image=left_third((96, 96)))
    repainted = np.asarray(arguments["mask_image"]) > 127
    assert np.array_equal(repainted, np.asarray(left_third((48, 96))) > 127)


def test_a_side_that_is_left_out_follows_the_picture(sdxl, tmp_path):
    given = picture(0, 96, 64)
    assert ours(sdxl, input=given, width=48, strength=1, **FAST)[0].size == (48, 32)
    with http(sdxl, tmp_path, max_pixels="4096") as client:
        body, tall = {"prompt": "a cat", "width": 32, **FAST}, png(picture(0, 8, 64))
        answer = client.post("/v1/images/edits", data=body, files={"image": tall})
    assert (answer.status_code, "--max-pixels" in answer.text) == (400, True)


def test_a_large_photo_is_inpainted_at_the_models_area_in_its_own_shape(sdxl):
    photo = Image.new("RGB", (1600, 400))
    assert ours(sdxl, input=photo, mask_image=left_third(photo.size), **FAST)[0].size == (128, 32)


def test_a_phones_photo_is_edited_at_the_models_area_unless_its_size_is_given(sdxl):
    photo = Image.new("RGB", (4032, 3024))
    editor = diffusers.AutoPipelineForImage2Image.from_pipe(sdxl._stage.pipeline)
    assert arguments_for(editor, photo)["image"].size == (72, 56)
    assert ours(sdxl, input=photo, strength=1, **FAST)[0].size == (72, 56)
    assert arguments_for(editor, photo, width=4032)["image"].size == photo.size
    assert arguments_for(editor, Image.new("RGB", (2048, 2048)))["image"].size == (2048, 2048)


def test_an_editor_that_inpaints_at_its_own_area_is_planned_for_that_area():
    pipeline = qwen_image_seeded.editing(1, "QwenImageEditInpaintPipeline")
    arguments = arguments_for(pipeline, Image.new("RGB", (2000, 2000)))
    assert (arguments["width"], arguments["height"]) == (1024, 1024)


def test_a_control_picture_is_cropped_with_the_input(sdxl):
    plain = sdxl._stage.pipeline
    controlnet = diffusers.ControlNetModel.from_unet(plain.unet)
    kind = diffusers.StableDiffusionXLControlNetImg2ImgPipeline
    pipeline = kind(**plain.components, controlnet=controlnet)
    given, edges = picture(0, 96, 64), picture(1, 96, 64)
    arguments = arguments_for(pipeline, given, control_image=edges, width=64, height=64)
    assert arguments["image"] == given.crop((16, 0, 80, 64))
    assert arguments["control_image"] == edges.crop((16, 0, 80, 64))
    # It has no size of its own, so a picture is shrunk only if it is far larger.
    assert arguments_for(pipeline, picture(0, 1600, 400), control_image=edges)["width"] == 1600


def test_strokes_on_a_transparent_layer_repaint_only_the_strokes(sdxl, tmp_path):
    given, size = picture(0, 64, 64), (64, 64)
    expected = ours(sdxl, input=given, mask_image=left_third(size), **FAST)
    strokes = left_third(size, "RGBA", (0, 0, 0, 0), "white")
    assert distance(ours(sdxl, input=given, mask_image=strokes, **FAST), expected) == 0
    # OpenAI's `mask` is the other way round: it is transparent where to edit.
    hole = left_third(size, "RGBA", "white", (0, 0, 0, 0))
    with http(sdxl, tmp_path) as client:
        for name, mask in [("mask_image", strokes), ("mask", hole)]:
            body, files = {"prompt": PROMPT, "seed": 3, **FAST}, {name: png(mask)}
            answer = client.post(
                "/v1/images/edits", data=body, files={"image": png(given), **files}
            )
            assert distance(pictures_in(answer), expected) == 0


def test_wan_gives_a_portrait_picture_a_portrait_video(saved):
    folder, portrait = saved(wan_seeded.image_to_video), picture(0, 48, 96)
    with Omni(folder) as omni:
        for given, expected in [
            ((1080, 1920), (464, 832)),
            ((480, 832), (480, 832)),
            ((832, 480), (832, 480)),
            ((100, 100), (624, 624)),
            ((4000, 1), (8192, 16)),
        ]:
            arguments = arguments_for(omni._stage.pipeline, Image.new("RGB", given))
            (width, height), image = expected, arguments["image"]
            assert (arguments["width"], arguments["height"]) == expected
            assert image.width * height == image.height * width
        options = {"num_frames": 5, **FAST}
        assert ours(omni, input=portrait, width=32, **options)[0].size == (32, 64)
        options |= {"width": 48, "height": 32}
        expected = stock(folder, input=portrait.crop((0, 32, 48, 64)), **options)
        assert distance(ours(omni, input=portrait, **options), expected) <= 1


def test_a_model_with_fixed_shapes_gets_the_nearest(saved):
    pipeline = diffusers.FluxKontextPipeline.from_pretrained(saved(flux_seeded.flux))
    arguments = arguments_for(pipeline, picture(0, 300, 400))
    assert (arguments["width"], arguments["height"]) == arguments["image"].size == (880, 1184)
    assert arguments["max_area"] == 880 * 1184
