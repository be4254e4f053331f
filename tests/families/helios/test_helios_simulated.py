"""Helios on a simulated accelerator, where its noise and its frames could go wrong."""

import pytest

from omni_core import Omni
from omni_core.families.helios import seeded
from omni_core.testing.seeded import picture, save_pipeline
from support.families import distance, ours, stock

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]

CLIP = {"width": 16, "height": 16, "max_sequence_length": 16, "num_frames": 33}
CLIP |= {"num_inference_steps": 1, "guidance_scale": 1, "input": picture(1, 16, 16)}


def test_the_noise_on_an_input_comes_from_the_hosts_generator(simulated, tmp_path):
    folder = seeded.save_checkpoint(tmp_path)
    with Omni(folder, dtype="float32") as omni:
        (stage,) = omni._stages.values()
        assert stage.pipeline.transformer.device.type != "cpu"
        assert distance(ours(omni, **CLIP), stock(folder, **CLIP)) <= 1


def test_the_pyramid_gives_the_cpus_frames(simulated, tmp_path):
    folder = save_pipeline(seeded.distilled, tmp_path)
    options = {"width": 64, "height": 64, "max_sequence_length": 16, "num_frames": 5}
    options |= {"num_inference_steps": 3, "is_amplify_first_chunk": False}
    with Omni(folder, platform="cpu") as omni:
        expected = ours(omni, **options)
    with Omni(folder, dtype="float32") as omni:
        assert distance(ours(omni, **options), expected) <= 1
