"""Turns latents into rough pixels with one small matrix, which is fitted to the model's own VAE."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PROBE_LATENTS = 24
"""The side, in latents, of the image to which the matrix is fitted."""
_PROBE_PATCHES = 12
_RIDGE = 1e-3


class LatentColors:
    """LatentColors map each latent, as the denoiser sees it, to the color that it decodes to."""

    def __init__(self, vae: Any, scale: int, is_video_vae: bool, device: torch.device) -> None:
        """Encodes one small image of colored patches. `scale` is a latent's side in pixels."""
        generator = torch.Generator("cpu").manual_seed(0)
        noise = torch.rand(1, 4, _PROBE_PATCHES, _PROBE_PATCHES, generator=generator) * 2 - 1
        # As in a photo, brightness varies more than hue does.
        patches = (noise[:, :1] + 0.6 * noise[:, 1:]).clamp(-1, 1)
        probe = functional.interpolate(patches, size=_PROBE_LATENTS * scale, mode="bilinear")
        pixels = probe.to(device, vae.dtype)
        encoded = vae.encode(pixels.unsqueeze(2) if is_video_vae else pixels)
        # The first field is a distribution, or else the latents themselves.
        latents = encoded[0] if torch.is_tensor(encoded[0]) else encoded[0].mode()
        latents = _normalized(vae, latents.float().cpu().flatten(1, -3))
        colors = functional.adaptive_avg_pool2d(probe, latents.shape[-2:])
        rows = _rows(latents)[0].double()
        gram = rows.T @ rows
        # Some channels hardly vary in so plain an image, and must not get huge weights.
        gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
        self._matrix = torch.linalg.solve(gram, rows.T @ colors[0].flatten(1).T.double()).float()
        self.channels = latents.shape[1]

    def pixels(self, latents: Tensor) -> Tensor:
        """Returns [batch, 3, height, width] from -1 to 1, with one pixel for each latent."""
        return (_rows(latents) @ self._matrix).mT.unflatten(2, latents.shape[-2:])


def unpacked(latents: Tensor, channels: int, height: int, width: int) -> Tensor | None:
    """Returns latents as [batch, channels, height, width], or None if their layout is unknown.

    Many transformers take a token for each patch of latents. `height` and `width` are in latents.
    """
    if latents.ndim != 3:
        latents = latents.flatten(1, -3)  # A video VAE gives an image one frame.
        return latents if latents.shape[1] == channels else None
    patch = math.isqrt(latents.shape[2] // channels)
    if not patch or latents.shape[1:] != (height * width // patch**2, channels * patch**2):
        return None
    grid = latents.mT.unflatten(2, (height // patch, width // patch))
    return functional.pixel_shuffle(grid, patch)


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
