"""Times a step of Stable Diffusion 1.5's UNet, with seeded weights, beside its peers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from omni_core.bench.model_calls import ModelCall
from omni_core.bench.real_size.lineup import REFERENCE, compare, lineup_table, wrong_output
from omni_core.bench.real_size.session import SeededModel, Setup
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.families.stable_diffusion import benchmark_sd_cpp

SETUPS = {
    REFERENCE: Setup("torch", "float32"),
    "omni": Setup("omni", "float32"),
    "omni int8": Setup("omni", "int8"),
    "OpenVINO": Setup("openvino", "float32"),
    # OpenVINO chooses bfloat16 by itself where the processor has it.
    "OpenVINO bfloat16": Setup("openvino", "bfloat16"),
}
UNET = SeededModel("Stable Diffusion 1.5's UNet, a step at 512x512", f"{__name__}:build")

_PROGRAMS = {"stable-diffusion.cpp Q8_0": benchmark_sd_cpp.denoising}
_ROUNDS = 3
_TEXT_TOKENS = 77
_TEXT_WIDTH = 768


def build(small: bool) -> ModelCall:
    """Returns the UNet, with the inputs for one branch of guidance."""
    from diffusers import UNet2DConditionModel

    side = 8 if small else 64
    widths = (32, 64, 64, 64) if small else (320, 640, 1280, 1280)
    unet = UNet2DConditionModel(
        sample_size=side, block_out_channels=widths, cross_attention_dim=_TEXT_WIDTH
    )

    def step(unet: Any, latents: Tensor, timestep: Tensor, text: Tensor) -> Any:
        return unet(latents, timestep, text, return_dict=False)[0]

    latents, text = torch.randn(1, 4, side, side), torch.randn(1, _TEXT_TOKENS, _TEXT_WIDTH)
    return ModelCall(unet, step, latents, torch.tensor([500]), text)


def _run(run: SuiteRun) -> Iterator[Result]:
    return compare(SETUPS, run.workloads or [UNET], run, _ROUNDS, _PROGRAMS)


SUITE = Suite(run=_run, table=lineup_table, fault=wrong_output, has_one_result=True)
