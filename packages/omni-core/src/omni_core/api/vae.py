"""The operators `vae_decode` and `vae_encode`, which let a kernel run a whole VAE.

A kernel is given a batch that fits in memory, or one tile. The core does the slicing, the tiling
and the blending. A problem's shape is a `VaeShape`, by which a kernel declines the VAEs that it
does not know.

Features:
    video         the input is [batch, channels, frames, height, width]
    audio         the input is [batch, channels, samples]
    conditioning  the VAE was given more than its input, such as a timestep
    hooks         the user has hooked or wrapped one of its modules, which must still be called
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class VaeGeometry:
    """A VaeGeometry says how a VAE's latents map to pixels and frames."""

    spatial: int
    """Pixels along each side of one latent."""
    temporal: int = 1
    """Frames from each latent frame after the first, which gives one."""

    def latent_frames(self, frames: int) -> int:
        """Returns how many latent frames a video is encoded to, rounded down."""
        return (frames - 1) // self.temporal + 1

    def frames(self, latent_frames: int) -> int:
        """Returns how many frames so many latent frames are decoded to."""
        return (latent_frames - 1) * self.temporal + 1


class VaeShape(NamedTuple):
    """A VaeShape names a call's VAE, and gives the size of its latents or pixels."""

    vae_class: str
    """The name of the VAE's exact class, such as "AutoencoderKL"."""
    batch: int
    channels: int
    frames: int
    """1 for an image and for audio."""
    height: int
    """1 for audio."""
    width: int
    """For audio, the length."""


@dataclass(slots=True, kw_only=True)
class VaeDecode:
    """A VaeDecode asks for the pixels of some latents, as `vae.decode(latents).sample` gives them.

    The pipeline has already undone the latents' scaling.
    """

    operator: ClassVar[str] = "vae_decode"
    vae: nn.Module
    """The library's model, with its weights on the device."""
    latents: Tensor
    stock: Callable[..., Tensor]
    """Runs the library's own decode: `stock()` on these latents, and `stock(x)` on others.
    The constructor takes a function of one tensor, and gives it that default."""
    conditioning: Mapping[str, Any] = field(default_factory=dict)
    """The VAE's other arguments, by name. `stock` already passes them on."""

    def __post_init__(self) -> None:
        self.stock = _with_default_input(self.stock, self.latents)

    @property
    def input(self) -> Tensor:
        """The latents, under the name that every operator's call gives its first tensor."""
        return self.latents


@dataclass(slots=True, kw_only=True)
class VaeEncode:
    """A VaeEncode asks for what a VAE's encoder makes of some pixels, before any sampling.

    For a variational encoder that is `vae.encode(pixels).latent_dist.parameters`: the means and
    then the log-variances, along the channels. For any other, it is the latents.
    """

    operator: ClassVar[str] = "vae_encode"
    vae: nn.Module
    """The library's model, with its weights on the device."""
    pixels: Tensor
    stock: Callable[..., Tensor]
    """Runs the library's own encode: `stock()` on these pixels, and `stock(x)` on others.
    The constructor takes a function of one tensor, and gives it that default."""
    conditioning: Mapping[str, Any] = field(default_factory=dict)
    """The VAE's other arguments, by name. `stock` already passes them on."""

    def __post_init__(self) -> None:
        self.stock = _with_default_input(self.stock, self.pixels)

    @property
    def input(self) -> Tensor:
        """The pixels, under the name that every operator's call gives its first tensor."""
        return self.pixels


def _with_default_input(
    function: Callable[[Tensor], Tensor], default: Tensor
) -> Callable[..., Tensor]:
    def stock(x: Tensor = default) -> Tensor:
        return function(x)

    return stock
