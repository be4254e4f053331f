"""Wan's causal video VAE as a chain of steps. It has no GroupNorm, so its tiles are exact."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import VaeGeometry
from omni_core.vae.adapters import StepwiseAdapter, whole_network_step
from omni_core.vae.chain import (
    DOUBLE,
    HALF,
    HISTORY_FRAMES,
    ChainStep,
    Function,
    module_step,
    weighted_layers,
)

_FRAMES_PER_LATENT = 4


class WanAdapter(StepwiseAdapter):
    """Serves `AutoencoderKLWan`, of both Wan 2.1 and Wan 2.2."""

    is_video = True
    streams_frames = True
    class_prefix: ClassVar[str] = "Wan"
    """How the names of its networks' and blocks' classes begin."""
    decoder_takes_first_chunk: ClassVar[bool] = True
    """Whether its decoder has a `first_chunk` argument."""

    def geometry(self) -> VaeGeometry:
        spatial = 2 ** (len(self.vae.config.dim_mult) - 1) * self._patch_size
        return VaeGeometry(spatial=spatial, temporal=_FRAMES_PER_LATENT)

    def is_stock_class(self, class_name: str) -> bool:
        return class_name.startswith(self.class_prefix)

    def network_steps(self, network: Any, decodes: bool) -> Iterator[ChainStep]:
        def activate(x: Tensor) -> Any:
            return network.nonlinearity(network.norm_out(x))

        yield module_step(network.conv_in, partial(_start_layer, network.conv_in, lambda x: x))
        if decodes:
            yield _block_step(network.mid_block)
        for block in network.up_blocks if decodes else network.down_blocks:
            if hasattr(block, "upsamplers"):
                yield from map(_block_step, [*block.resnets, *(block.upsamplers or ())])
            else:
                yield _block_step(block)
        if not decodes:
            yield _block_step(network.mid_block)
        yield module_step(network.conv_out, partial(_start_layer, network.conv_out, activate))

    def opaque_step(self, network: Any, decodes: bool) -> ChainStep:
        config = self.vae.config
        start = partial(_start_block, network, decodes and self.decoder_takes_first_chunk)
        step = whole_network_step(start, decodes, len(config.dim_mult), config.base_dim)
        time_zoom = Fraction(_FRAMES_PER_LATENT)
        return replace(step, time_zoom=time_zoom if decodes else 1 / time_zoom)

    def with_pixel_steps(self, steps: list[ChainStep], decodes: bool) -> list[ChainStep]:
        if decodes:
            return [*steps, _unpatchify_step(steps[-1].channels[1], self._patch_size)]
        return [_patchify_step(steps[0].channels[0], self._patch_size), *steps]

    @property
    def _patch_size(self) -> int:
        return self.vae.config.get("patch_size") or 1


def _block_step(block: Any) -> ChainStep:
    modules = list(block.modules())
    # Such as "upsample3d" or "downsample2d". Empty if the block has no resampler.
    mode = next((module.mode for module in modules if hasattr(module, "resample")), "")
    overrides: dict[str, Any] = {}
    if mode.startswith(("up", "down")):
        overrides["zoom"] = DOUBLE if mode.startswith("up") else HALF
        if "3d" in mode:
            overrides["time_zoom"] = overrides["zoom"]
    if hasattr(block, "resample"):
        time_conv = getattr(block, "time_conv", None)
        spatial_conv = next(layer for layer in weighted_layers(block) if layer is not time_conv)
        out_channels, in_channels = spatial_conv.weight.shape[:2]
        overrides |= {"channels": (in_channels, out_channels), "copies": 2}
    elif mode:
        overrides["channels"] = block.resnets[0].in_dim, block.resnets[-1].out_dim
    if any(hasattr(module, "to_qkv") for module in modules):
        overrides |= {"reach": None, "copies": 8}
    if hasattr(block, "to_qkv"):  # Attention sees each frame alone, so it keeps no frames.
        return module_step(block, **overrides)
    start = partial(_start_block, block, hasattr(block, "upsampler"))
    return module_step(block, start, **overrides)


def _start_block(block: Any, takes_first_chunk: bool) -> Function:
    """Returns a function that runs a block with a new frame cache, so no tile sees another's."""
    cache = [None] * sum(isinstance(module, nn.Conv3d) for module in block.modules())
    is_first = True

    def run(x: Tensor) -> Any:
        nonlocal is_first
        keywords = {"first_chunk": is_first} if takes_first_chunk else {}
        is_first = False
        return block(x, feat_cache=cache, feat_idx=[0], **keywords)

    return run


def _start_layer(convolution: Any, prepare: Function) -> Function:
    """Returns a function that runs a causal convolution, and keeps the frames that it will need."""
    history: Tensor | None = None

    def run(x: Tensor) -> Any:
        nonlocal history
        x = prepare(x)
        output = convolution(x, history)
        kept = [x[:, :, -HISTORY_FRAMES:]]
        if history is not None and x.shape[2] < HISTORY_FRAMES:
            kept.insert(0, history[:, :, -1:])
        history = torch.cat(kept, dim=2)
        return output

    return run


def _patchify_step(patch_channels: int, patch: int) -> ChainStep:
    def run(x: Tensor) -> Tensor:
        # Wan numbers a patch's pixels by column.
        return functional.pixel_unshuffle(x.transpose(1, 2).mT, patch).mT.transpose(1, 2)

    channels = patch_channels // patch**2, patch_channels
    return ChainStep(start=lambda: run, channels=channels, zoom=Fraction(1, patch))


def _unpatchify_step(patch_channels: int, patch: int) -> ChainStep:
    def run(x: Tensor) -> Tensor:
        return functional.pixel_shuffle(x.transpose(1, 2).mT, patch).mT.transpose(1, 2).clamp(-1, 1)

    return ChainStep(start=lambda: run, channels=(patch_channels, 3), zoom=Fraction(patch))


VAE_ADAPTERS = {"AutoencoderKLWan": WanAdapter}
