"""What the core knows about each class of VAE: its geometry, and how it can be tiled.

A family gives its adapters in its `vae_adapters` table, by the name of the diffusers class.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from omni_core.api import InputError, VaeGeometry
from omni_core.config.tiling import Tiling
from omni_core.internals.torch_modules import has_forward_hooks, unwrapped
from omni_core.internals.vae import SAMPLE_METHODS, MethodNames
from omni_core.mesh.rank_group import RankGroup
from omni_core.plugin.families import family_table
from omni_core.vae.chain import DOUBLE, HALF, Chain, ChainStep, Function, module_step, run_at_scale
from omni_core.vae.layout import in_latents

_MAX_ATTENDED = 128 * 128  # Pixels. Attention over more runs on lattices.
_USUAL_LEVELS = 4
_OPAQUE_WIDTH = 8  # An opaque network is costed at this many times its base channels.


class VaeAdapter:
    """A VaeAdapter describes one VAE instance to the tiler and the planner.

    This base class serves the VAEs that no adapter knows. Their geometry is guessed, and their only
    tiles are diffusers' own.
    """

    declares_geometry: ClassVar[bool] = False
    streams_frames: ClassVar[bool] = False
    """Whether it can decode a video a few frames at a time."""
    kernel_methods: ClassVar[MethodNames] = SAMPLE_METHODS
    """The VAE's methods whose work is offered to the VAE operators."""
    watches_infinities: ClassVar[bool] = False
    """Whether its family checks decoded pixels before they are clamped, so the core need not."""

    def __init__(self, vae: Any) -> None:
        self.vae = vae

    def geometry(self) -> VaeGeometry:
        """Returns how latents map to pixels."""
        channels = getattr(getattr(self.vae, "config", None), "block_out_channels", None)
        levels = len(channels) if isinstance(channels, list | tuple) else _USUAL_LEVELS
        return VaeGeometry(
            spatial=self._stated_ratio("spatial_compression_ratio", 2 ** (levels - 1)),
            temporal=self._stated_ratio("temporal_compression_ratio", 1),
        )

    def check_tiling(self, tiling: Tiling, required: bool) -> None:
        """Refuses a tiling that this VAE cannot honour. `required` says that the user asked."""
        name = type(self.vae).__name__
        if tiling.tile or tiling.overlap is not None or tiling.seamless:
            raise InputError(
                f"{name} declares no geometry, so its tiles cannot be chosen. Use "
                "`vae_tiling=True` (--vae-use-tiling) for its own tiling."
            )
        if required and tiling.tiles and not hasattr(self.vae, "use_tiling"):
            raise InputError(f"{name} cannot be tiled. Leave `vae_tiling` and its flags out.")
        if tiling.slices and not hasattr(self.vae, "use_slicing"):
            raise InputError(f"{name} cannot slice batches. Leave `vae_use_slicing` out.")

    def _stated_ratio(self, name: str, default: int) -> int:
        config = getattr(self.vae, "config", None)
        for ratio in (vars(self.vae).get(name), getattr(config, name, None)):
            if isinstance(ratio, int):
                return ratio
        return default


class TrainedTilesAdapter(VaeAdapter):
    """Serves a video VAE that was trained on its own tiles, which are therefore never off.

    Their size and places are part of the model, so the core does not cut tiles of its own.
    """

    declares_geometry = True
    streams_frames = True
    tiling_attributes: ClassVar[tuple[str, ...]] = ()
    """The VAE's attributes that `set_up_tiles` may set. They are restored when tiling is undone."""

    def set_up_tiles(self, tiling: Tiling, requested: bool, group: RankGroup) -> None:
        """Applies the user's tile size and blend, and has the group's ranks share the tiles."""
        raise NotImplementedError

    def decode_frames(self, latents: Tensor) -> Iterator[Tensor]:
        """Decodes one video, a few frames at a time."""
        raise NotImplementedError

    def tile_latents(self, tiling: Tiling) -> tuple[int, int, int]:
        """Returns the frames, height and width of the largest tile that a VAE kernel decodes."""
        raise NotImplementedError

    def working_memory(self, height: int, width: int, itemsize: int) -> int:
        """Returns the bytes that decoding one sample of that many pixels takes."""
        raise NotImplementedError


class StepwiseAdapter(VaeAdapter):
    """Serves a VAE whose networks can be restated as a chain of steps, which the core tiles."""

    declares_geometry = True
    is_video: ClassVar[bool] = False

    def check_tiling(self, tiling: Tiling, required: bool) -> None:
        in_latents(tiling, self.geometry().spatial)

    def chain(self, decodes: bool, opaque: bool = False) -> Chain:
        """Returns the decoder with `post_quant_conv`, or the encoder with `quant_conv`, as steps.

        A network that is hooked, or is not diffusers' own, becomes a single opaque step.
        `opaque` asks for that step in any case.
        """
        network = self.vae.decoder if decodes else self.vae.encoder
        opaque = opaque or not self._is_stock(network)
        if opaque:
            steps = [self.opaque_step(network, decodes)]
        else:
            steps = list(self.network_steps(unwrapped(network), decodes))
        quantizer = self.vae.post_quant_conv if decodes else self.vae.quant_conv
        if quantizer is not None:
            steps.insert(0 if decodes else len(steps), module_step(quantizer))
        return Chain(
            steps=self.with_pixel_steps(steps, decodes),
            geometry=self.geometry(),
            decodes=decodes,
            is_video=self.is_video,
            is_opaque=opaque,
        )

    def is_stock_class(self, class_name: str) -> bool:
        """Returns whether `network_steps` restates the `forward` of this diffusers class."""
        raise NotImplementedError

    def network_steps(self, network: Any, decodes: bool) -> Iterator[ChainStep]:
        """Yields the steps of a stock encoder or decoder, in order."""
        raise NotImplementedError

    def opaque_step(self, network: Any, decodes: bool) -> ChainStep:
        """Returns one step that calls the whole network."""
        raise NotImplementedError

    def with_pixel_steps(self, steps: list[ChainStep], decodes: bool) -> list[ChainStep]:
        """Adds what the VAE does to pixels outside its networks, such as patching or clamping."""
        return steps

    def _is_stock(self, network: nn.Module) -> bool:
        if has_forward_hooks(network):
            return False
        for module in _restated_modules(unwrapped(network)):
            module_class = type(module)
            if not module_class.__module__.startswith("diffusers."):
                return False
            if not self.is_stock_class(module_class.__name__):
                return False
            if "forward" in vars(module) or has_forward_hooks(module):
                return False
        return True


class ImageAdapter(StepwiseAdapter):
    """Serves `AutoencoderKL`, and the classes that have the same networks."""

    def geometry(self) -> VaeGeometry:
        return VaeGeometry(spatial=2 ** (len(self.vae.config.block_out_channels) - 1))

    def is_stock_class(self, class_name: str) -> bool:
        blocks = ("UNetMidBlock2D", "UpDecoderBlock2D", "DownEncoderBlock2D")
        return class_name in ("Encoder", "Decoder", *blocks)

    def network_steps(self, network: Any, decodes: bool) -> Iterator[ChainStep]:
        def run_last_layers(x: Tensor) -> Any:
            return network.conv_out(network.conv_act(network.conv_norm_out(x)))

        yield module_step(network.conv_in)
        if decodes:
            yield from _middle_steps(network.mid_block)
        for block in network.up_blocks if decodes else network.down_blocks:
            yield from map(_resnet_step, block.resnets)
            resamplers = block.upsamplers if decodes else block.downsamplers
            for resampler in resamplers or ():
                yield module_step(resampler, zoom=DOUBLE if decodes else HALF)
        if not decodes:
            yield from _middle_steps(network.mid_block)
        yield module_step(network.conv_out, lambda: run_last_layers, normalizes=True)

    def opaque_step(self, network: Any, decodes: bool) -> ChainStep:
        channels = self.vae.config.block_out_channels
        return whole_network_step(lambda: network, decodes, len(channels), channels[0])


def adapter_of(vae: Any) -> VaeAdapter:
    """Returns the adapter for a VAE's class, or for the diffusers class that it inherits."""
    adapters = {"AutoencoderKL": ImageAdapter, **family_table("vae_adapters")}
    for vae_class in type(vae).__mro__:
        if vae_class.__module__.startswith("diffusers.") and vae_class.__name__ in adapters:
            adapter: VaeAdapter = adapters[vae_class.__name__](vae)
            return adapter
        if vars(vae_class).keys() & set(SAMPLE_METHODS):  # This class computes something else.
            break
    return VaeAdapter(vae)


def whole_network_step(
    start: Callable[[], Function], decodes: bool, levels: int, base_channels: int
) -> ChainStep:
    """Returns the opaque step of a network that doubles or halves the picture between levels."""
    zoom = (DOUBLE if decodes else HALF) ** (levels - 1)
    widest = _OPAQUE_WIDTH * base_channels
    return ChainStep(
        start=lambda: partial(run_at_scale, start(), zoom),
        channels=(1, widest) if decodes else (widest, 1),
        zoom=zoom,
    )


def _restated_modules(network: Any) -> Iterator[nn.Module]:
    """Yields the modules whose `forward` the steps restate, and so never call."""
    yield network
    blocks = [*getattr(network, "up_blocks", ()), *getattr(network, "down_blocks", ())]
    blocks.append(getattr(network, "mid_block", None))
    yield from (block for block in blocks if hasattr(block, "resnets"))


def _resnet_step(block: Any) -> ChainStep:
    def run(x: Tensor) -> Any:
        return block(x, None)  # A VAE has no timestep embedding.

    return module_step(block, lambda: run, normalizes=True)


def _attention_step(attention: Any) -> ChainStep:
    return module_step(attention, lambda: partial(_attend, attention), reach=None, copies=6)


def _middle_steps(block: Any) -> Iterator[ChainStep]:
    yield _resnet_step(block.resnets[0])
    for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
        if attention is not None:
            yield _attention_step(attention)
        yield _resnet_step(resnet)


def _attend(attention: Any, x: Tensor) -> Any:
    """Runs self-attention, approximately on a large picture, where it would take quadratic time.

    Such a picture is split into lattices, each of which has every nth row and column. A pixel
    attends only to its lattice, which is an even sample of the whole picture.
    """
    height, width = x.shape[-2:]
    stride = math.ceil(math.sqrt(height * width / _MAX_ATTENDED))
    if stride == 1:
        return attention(x)
    output = torch.empty_like(x)
    for top, left in product(range(min(stride, height)), range(min(stride, width))):
        lattice = (..., slice(top, None, stride), slice(left, None, stride))
        output[lattice] = attention(x[lattice].contiguous())
    return output
