"""Times MiniMax-H3's video decoder on an accelerator, with omni's kernels and without."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from omni_core.bench.device import Comparison, DeviceSetup, device_suite
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.optimize import optimize

_TRIAL_CONFIG = {"decoder_num_layers": 1, "decoder_num_attention_heads": 2}


def _comparisons(setup: DeviceSetup) -> Iterator[Comparison]:
    from diffusers import AutoencoderKLMiniMaxH3

    with setup.device:
        stock = AutoencoderKLMiniMaxH3(**(_TRIAL_CONFIG if setup.is_trial else {})).eval()
    for name, weight in stock.named_parameters():
        if name.endswith(("scale1", "scale2")):  # They start at zero, which would hide errors.
            weight.detach().normal_(std=0.1)
    height, width = (4, 6) if setup.is_trial else (28, 40)
    latents = setup.random(1, 24, 7, height, width).float()
    optimized = optimize(copy.deepcopy(stock), platform=setup.selector.backend.name)

    def decode(vae: Any) -> Any:
        with torch.autocast(setup.device.type, setup.dtype, enabled=setup.dtype != torch.float32):
            return vae.decode(latents).sample

    yield Comparison(
        f"MiniMax-H3 VAE decode to 22x{height * 16}x{width * 16}, float32 weights under autocast",
        partial(decode, optimized),
        lambda: sorted(kernel_calls(optimized)),
        {"eager": partial(decode, stock)},
        setup.dtype,
    )


SUITE = device_suite(_comparisons)
