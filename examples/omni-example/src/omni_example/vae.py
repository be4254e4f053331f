"""A kernel that runs the whole decoder of one class of VAE, as a vendor's compiled graph would."""

from typing import Any

import torch
from torch.nn.functional import silu

from omni_core.api import Kernel, Limits, Problem, VaeDecode


def decode(call: VaeDecode) -> torch.Tensor:
    """Turns a batch of latents, or one tile of them, into pixels."""
    vae: Any = call.vae
    decoder = vae.decoder
    x = call.latents
    if vae.post_quant_conv is not None:
        x = vae.post_quant_conv(x)
    x = decoder.mid_block(decoder.conv_in(x))
    for block in decoder.up_blocks:
        x = block(x)
    # This is the largest tensor of all, so it is activated in place.
    x = silu(decoder.conv_norm_out(x), inplace=True)
    pixels: torch.Tensor = decoder.conv_out(x)
    return pixels


def declines(problem: Problem) -> str | None:
    """Passes any other VAE on to the next kernel. `explain` shows the reason."""
    if problem.shape.vae_class != "AutoencoderKL":
        return "it knows only the layers of AutoencoderKL"
    return None


VAE_DECODE = Kernel(
    name="example.vae_decode",
    operator="vae_decode",
    load=lambda: decode,
    limits=Limits(dtypes={torch.float32}),
    declines=declines,
)
