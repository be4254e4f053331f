"""Times Stable Diffusion's VAE beside the compilers. Its imports count in their peak memory."""

import torch

from omni_core.bench.model_calls import ModelCall, vae_decode_call
from omni_core.bench.models import model_suite


def decode_call() -> ModelCall:
    """Returns a full-sized VAE, and latents for it to decode."""
    from diffusers import AutoencoderKL

    # Seeded weights: speed does not depend on their values, and this needs no download.
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    )
    return vae_decode_call(vae, torch.randn(1, 4, 32, 32))


SUITE = model_suite("Stable Diffusion VAE decode to 256x256", f"{__name__}:decode_call", rounds=7)
