"""Draws the noise that Helios's pyramid adds each time that it doubles a chunk's size.

The stock method factors a singular covariance in float32. Whether that succeeds depends on how the
processor rounds, and on some it always fails. This draws the same numbers, and factors in float64.
"""

import torch
from torch import Tensor

_JITTER = 1e-8  # The stock method's too, but float32 rounds it away.


def sample_block_noise(
    gamma: float,
    batch: int,
    channels: int,
    frames: int,
    height: int,
    width: int,
    patch_size: tuple[int, int, int],
    device: torch.device,
    generator: torch.Generator | list[torch.Generator],
) -> Tensor:
    """Returns unit noise in which any two values of one patch have a covariance of `-gamma`."""
    if isinstance(generator, list):
        (generator,) = generator
    _, patch_height, patch_width = patch_size
    rows, columns = height // patch_height, width // patch_width
    patch_values = patch_height * patch_width
    covariance = (1 + gamma + _JITTER) * torch.eye(patch_values, dtype=torch.float64) - gamma
    factor = torch.linalg.cholesky(covariance).float()

    patches = batch * channels * frames * rows * columns
    noise: Tensor = torch.randn(patches, patch_values, generator=generator) @ factor.T
    noise = noise.view(batch, channels, frames, rows, columns, patch_height, patch_width)
    return noise.transpose(4, 5).reshape(batch, channels, frames, height, width).to(device)
