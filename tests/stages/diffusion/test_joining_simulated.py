"""Joining, previews and a loaded pipeline, on the simulated device."""

import numpy as np
import pytest
import torch

from omni_core import Omni
from omni_core.api import Preview
from support import models
from support.joining import arriving, assert_as_if_alone

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("offload", ["none", "module", "layer"])
def test_a_loaded_pipeline_moves_to_the_device_and_serves_requests_together(simulated, offload):
    pipeline = models.stable_diffusion_pipeline()
    requests = [
        {"prompt": "a cat", "seed": 0, "num_inference_steps": 4},
        {"prompt": "a dog", "seed": 1, "num_inference_steps": 2, "partial_images": 1},
    ]
    generator = torch.Generator().manual_seed(0)
    on_host = pipeline("a cat", num_inference_steps=4, generator=generator).images
    with Omni(pipeline, offload=offload) as omni:
        futures, rows = arriving(omni, *requests, during_call=1)
        assert rows == [2, 4, 4, 2]
        assert_as_if_alone(omni, requests, futures)
        assert sum(isinstance(chunk, Preview) for chunk in omni.stream(**requests[1])) == 1
    assert abs(futures[0].result() - np.asarray(on_host)).max() <= 1
    assert offload != "none" or pipeline.device.type == "sim"


def test_calls_that_are_replayed_as_graphs_keep_their_own_outputs(simulated):
    requests = [{"seed": seed, "num_inference_steps": steps} for seed, steps in enumerate((9, 5))]
    with Omni(models.ddpm_pipeline(), graph_capture=True) as omni:
        futures, rows = arriving(omni, *requests)
        assert rows == [1, 1, 2, 2, 2, 2, 2, 1, 1]
        assert_as_if_alone(omni, requests, futures)
