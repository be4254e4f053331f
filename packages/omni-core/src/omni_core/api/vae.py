"""The VAE contract: how latents map to pixels."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class VaeGeometry:
    spatial: int
    """Pixels along each side of one latent."""
    temporal: int = 1
    """Frames from each latent frame after the first, which gives one."""

    def latent_frames(self, frames: int) -> int:
        """Rounds down."""
        return (frames - 1) // self.temporal + 1

    def frames(self, latent_frames: int) -> int:
        return (latent_frames - 1) * self.temporal + 1
