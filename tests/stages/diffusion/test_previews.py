"""Rough images of a request that is still being denoised."""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_core import Omni
from omni_core.api import InputError, Notice, Picture, Preview, Progress
from omni_core.stages.diffusion.latent_colors import LatentColors, unpacked
from omni_core.stages.diffusion.previews import _clean_latents
from support import models, pipelines


def of_kind(chunks, kind):
    return [chunk for chunk in chunks if isinstance(chunk, kind)]


def test_a_real_models_previews_approach_its_images_and_leave_them_as_they_are():
    request = {"n": 2, "seed": 0, "num_inference_steps": 8, "scheduler": "ddim"}
    with Omni("google/ddpm-cifar10-32") as omni:
        chunks = list(omni.stream(**request, partial_images=3))
        images = omni.generate(**request)[0].images
    assert [picture.image.tobytes() for picture in of_kind(chunks, Picture)] == [
        image.tobytes() for image in images
    ]
    previews = of_kind(chunks, Preview)
    assert [(x.index, x.sample) for x in previews] == [(i, s) for i in range(3) for s in range(2)]
    assert [chunks[chunks.index(preview) - 1].step for preview in previews[::2]] == [2, 4, 6]
    for sample, image in enumerate(images):
        errors = [abs(np.asarray(x.image, int) - image).mean() for x in previews[sample::2]]
        assert errors == sorted(errors, reverse=True)
        assert errors[-1] < 12


def test_the_fitted_colors_show_a_real_vaes_latents():
    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    # It is a row of the photos that a diffusion model made.
    photos = Image.open(Path(__file__).parents[3] / "docs/images/first-result.png")
    image = np.array(photos.convert("RGB").crop((0, 0, 256, 96)))
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1
    latents = vae.encode(pixels).latent_dist.mode() * vae.config.scaling_factor
    shown = LatentColors(vae, 8, torch.device("cpu")).pixels(latents)
    expected = torch.nn.functional.avg_pool2d(pixels, 8)
    assert torch.corrcoef(torch.stack([shown.flatten(), expected.flatten()]))[0, 1] > 0.9


def test_packed_latents_are_read_as_their_pipeline_reads_them():
    latents = torch.randn(2, 4, 6, 8)
    tokens = diffusers.FluxPipeline._pack_latents(latents, 2, 4, 6, 8)
    assert torch.equal(unpacked(tokens, 4, 6, 8), latents)
    assert torch.equal(unpacked(tokens, 4, 3, 4), latents)
    assert torch.equal(unpacked(latents.movedim(1, -1)[:, None], 4, 6, 8), latents)
    patches = diffusers.Flux2Pipeline._patchify_latents(latents)
    assert torch.equal(unpacked(patches, 4, 6, 8), latents)
    with pytest.raises(ValueError, match="unknown layout"):  # As four maps, side by side.
        unpacked(patches, 4, 3, 4)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("name", ["DDIMScheduler", "EulerDiscreteScheduler"])
def test_the_estimate_is_the_schedulers_own(name, prediction):
    scheduler = getattr(diffusers, name).from_config(
        {"prediction_type": prediction, "clip_sample": False, "timestep_spacing": "leading"}
    )
    scheduler.set_timesteps(5)
    output, sample, timestep = (
        torch.randn(1, 4, 2, 2),
        torch.randn(1, 4, 2, 2),
        scheduler.timesteps[1],
    )
    estimate = _clean_latents(scheduler, output, timestep, sample)
    expected = scheduler.step(output, timestep, sample).pred_original_sample
    torch.testing.assert_close(estimate, expected, atol=1e-3, rtol=1e-3)


def test_a_transformers_previews_have_the_size_of_the_result_and_decode_nothing():
    with Omni(pipelines.flux_pipeline()) as omni:
        decoded = []
        request = {"size": "48x32", "partial_images": 3, "max_sequence_length": 16}
        with omni._stage.pipeline.vae.decoder.register_forward_hook(lambda *_: decoded.append(1)):
            chunks = list(omni.stream("a cat", num_inference_steps=3, **request))
    # Three steps leave room for only two.
    assert [preview.image.size for preview in of_kind(chunks, Preview)] == [(48, 32)] * 2
    assert len(of_kind(chunks, Progress)) == 4
    assert len(decoded) == 1


def test_a_preview_that_the_safety_checker_flags_is_not_sent():
    pipeline = models.stable_diffusion_pipeline()
    vars(pipeline)["safety_checker"] = "a stand-in, which flags the first image of each call"
    with Omni(pipeline) as omni:
        pipeline.run_safety_checker = lambda images, *_: (images, [True, False])
        chunks = list(omni.stream("a cat", n=2, num_inference_steps=2, partial_images=1))
    assert [preview.sample for preview in of_kind(chunks, Preview)] == [1]


def test_a_request_that_gets_no_previews_is_told_and_keeps_its_image():
    pipeline = models.stable_diffusion_pipeline()
    with Omni(pipeline) as omni:

        def reason(steps):
            request = {"prompt": "a cat", "seed": 0, "num_inference_steps": steps}
            chunks = list(omni.stream(**request, partial_images=2))
            assert of_kind(chunks, Picture)[0].image == omni.generate(**request)[0].images[0]
            (notice,) = of_kind(chunks, Notice)
            return notice.message

        with pipeline.vae.encoder.register_forward_pre_hook(lambda *_: 1 / 0):
            assert "cannot show this model's latents" in reason(3)
        assert "step before the last" in reason(1)


def test_a_video_model_refuses_previews(checkpoint):
    with Omni(checkpoint("wan")) as omni, pytest.raises(InputError, match="no images to preview"):
        omni.generate("a cat", partial_images=1)
