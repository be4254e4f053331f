"""Turns latents into rough pixels with one small matrix, which is fitted to the model's own VAE."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.vae.geometry import geometry_of

_PROBE_LATENTS = 24
"""The side, in latents, of the image to which the matrix is fitted."""
_PROBE_PATCHES = 12
_RIDGE = 1e-3


class LatentColors:
    """LatentColors map each latent, as the denoiser sees it, to the color that it decodes to."""

    def __init__(self, vae: Any, side: int, device: torch.device) -> None:
        """Encodes one small image of colored patches. `side` is about a latent's, in pixels."""
        generator = torch.Generator("cpu").manual_seed(0)
        noise = torch.rand(1, 4, _PROBE_PATCHES, _PROBE_PATCHES, generator=generator) * 2 - 1
        # As in a photo, brightness varies more than hue does.
        patches = (noise[:, :1] + 0.6 * noise[:, 1:]).clamp(-1, 1)
        probe = functional.interpolate(patches, size=_PROBE_LATENTS * side, mode="bilinear")
        latents = _normalized(vae, _encoded(vae, probe.to(device)))
        if not latents.isfinite().all():
            raise ValueError("The VAE overflowed.")
        colors = functional.adaptive_avg_pool2d(probe, (latents.shape[2], latents.shape[3]))
        rows = _rows(latents)[0].double()
        gram = rows.T @ rows
        # Some channels hardly vary in so plain an image, and must not get huge weights.
        gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
        self._matrix = torch.linalg.solve(gram, rows.T @ colors[0].flatten(1).T.double()).float()
        self.channels = latents.shape[1]
        self.side = probe.shape[-1] // latents.shape[-1]

    @classmethod
    def of(cls, pipeline: Any, device: torch.device) -> "LatentColors":
        """Fits the colors of a pipeline's VAE."""
        halvings = len(pipeline.vae.config.get("block_out_channels") or [1]) - 1
        return cls(pipeline.vae, max(geometry_of(pipeline).spatial, 1 << halvings), device)

    def pixels(self, latents: Tensor) -> Tensor:
        """Returns [batch, 3, height, width] from -1 to 1, with one pixel for each latent."""
        return torch.unflatten((_rows(latents) @ self._matrix).mT, 2, latents.shape[-2:])


def unpacked(latents: Tensor, channels: int, height: float, width: float) -> Tensor:
    """Returns latents as [batch, channels, height, width], or raises if their layout is unknown.

    `height` and `width` are in latents. Tokens need only their ratio.
    """
    if latents.ndim == 3:  # A token for each patch of latents.
        rows = round(math.sqrt(latents.shape[1] * height / width))
        latents = latents.mT.unflatten(2, (rows, -1))
        return functional.pixel_shuffle(latents, _patch_side(latents, channels))
    if latents.shape[1:] == (1, height, width, channels):
        latents = latents.movedim(-1, 1)
    latents = latents.flatten(1, -3)  # A video VAE gives an image one frame.
    if latents.shape[1] == channels:
        return latents
    grid = functional.pixel_shuffle(latents, _patch_side(latents, channels))
    if grid.shape[2:] != (height, width):
        raise ValueError("These latents have an unknown layout.")
    return grid


def _patch_side(latents: Tensor, channels: int) -> int:
    side = math.isqrt(latents.shape[1] // channels)
    if latents.shape[1] != channels * side**2:
        raise ValueError("These are not square patches of latents.")
    return side


def _encoded(vae: Any, pixels: Tensor) -> Tensor:
    """Returns an RGB image's latents on the host, as [1, channels, height, width]."""
    config = vae.config
    if config.get("in_channels") == 4 or config.get("input_channels") == 4:
        pixels = functional.pad(pixels, (0, 0, 0, 0, 0, 1), value=1.0)  # It is opaque.
    has_3d_layers = any(isinstance(module, torch.nn.Conv3d) for module in vae.modules())
    if has_3d_layers or config.get("scale_factor_temporal"):
        pixels = pixels.unsqueeze(2)
    # As in the pipelines, since SDXL's VAE overflows in float16.
    upcasts = vae.dtype == torch.float16 and config.get("force_upcast")
    try:
        if upcasts:
            vae.to(dtype=torch.float32)
        encoded = vae.encode(pixels.to(vae.dtype))[0]
    finally:
        if upcasts:
            vae.to(dtype=torch.float16)
    latents: Tensor = encoded if torch.is_tensor(encoded) else encoded.mode()
    return latents.float().cpu().flatten(1, -3)


def _rows(latents: Tensor) -> Tensor:
    """Returns a row for each latent, with a 1 at its end for the bias."""
    return functional.pad(latents.flatten(2).mT, (0, 1), value=1.0)


def _normalized(vae: Any, latents: Tensor) -> Tensor:
    """Scales an encoder's latents as pipelines do before they denoise."""
    config = vae.config
    if batch_norm := getattr(vae, "bn", None):  # Its statistics are those of patches.
        patch = math.isqrt(len(batch_norm.running_mean) // latents.shape[1])
        mean = batch_norm.running_mean.float().cpu().view(-1, 1, 1)
        deviation = (batch_norm.running_var.float().cpu() + batch_norm.eps).sqrt().view(-1, 1, 1)
        patches = functional.pixel_unshuffle(latents, patch)
        return functional.pixel_shuffle((patches - mean) / deviation, patch)
    if config.get("latents_mean") and config.get("latents_std"):
        mean = torch.tensor(config.latents_mean).view(-1, 1, 1)
        latents = (latents - mean) / torch.tensor(config.latents_std).view(-1, 1, 1)
    shift: float = config.get("shift_factor") or 0.0
    scale: float = config.get("scaling_factor") or 1.0
    return (latents - shift) * scale
