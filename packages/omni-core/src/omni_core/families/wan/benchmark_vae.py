"""Times Wan's VAE beside the compilers. Its imports count in each contender's peak memory."""

import torch

from omni_core.bench.model_calls import ModelCall, vae_decode_call
from omni_core.bench.models import model_suite


def decode_call() -> ModelCall:
    """Returns a full-sized VAE with seeded weights, and latents for it to decode."""
    from diffusers import AutoencoderKLWan

    return vae_decode_call(AutoencoderKLWan(), torch.randn(1, 16, 3, 16, 16))


SUITE = model_suite("Wan VAE decode to 9x128x128", f"{__name__}:decode_call", rounds=5)
