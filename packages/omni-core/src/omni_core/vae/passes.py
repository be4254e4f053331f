"""Describes a GroupNorm VAE's encoder or decoder as passes, for exact tiling.

A GroupNorm needs the statistics of its whole input, so no tile can run on past one until every
other tile has reached it. A pass is the work between two such stops.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import nn

from omni_core.internals.torch_modules import has_forward_hooks, unwrapped
from omni_core.vae.chain import Chain

_ATTENTION_PROCESSORS = (
    "AttnProcessor",
    "AttnProcessor2_0",
    "FusedAttnProcessor2_0",
    "SlicedAttnProcessor",
    "XFormersAttnProcessor",
)


@dataclass(frozen=True, kw_only=True)
class Pass:
    """A Pass is the work that every band finishes before any band goes further."""

    module: Any
    channels: tuple[int, int]
    """The channels of its input and of its output."""
    zoom: Fraction = Fraction(1)
    norm: Any = None
    """The GroupNorm that its input goes through first, if any."""
    keeps_input: bool = False
    """Whether the next pass adds this one's input to its own output."""
    in_place: bool = False
    """Whether its output can take the place of its input."""


@dataclass(frozen=True, kw_only=True)
class LocalPass(Pass):
    """A LocalPass is a convolution or a resampler with no norm, which is simply called on rows."""

    context: tuple[int, int]
    """How many input rows it reads above and below those under its output."""


@dataclass(frozen=True, kw_only=True)
class ConvolutionPass(Pass):
    """A ConvolutionPass is a GroupNorm, an activation and a 3x3 convolution.

    It is half of a residual block, or the network's end.
    """

    activation: Any
    block: Any = None
    """The residual block that it is half of."""


@dataclass(frozen=True, kw_only=True)
class AttentionPass(Pass):
    """An AttentionPass is self-attention over all of the picture's pixels."""


class _NotStockError(Exception):
    """A block is not as diffusers builds it, so its passes might compute something else."""


def passes_of(vae: Any, chain: Chain) -> list[Pass] | None:
    """Returns the chain's network as passes, or None if it cannot run in bands.

    A video VAE cannot. Nor can one whose network or block is hooked or replaced, since the passes
    would leave that change out. Single layers may be hooked or wrapped: they are still called.
    """
    if chain.is_video or chain.is_opaque:
        return None
    decodes = chain.decodes
    network = vae.decoder if decodes else vae.encoder
    quantizer = vae.post_quant_conv if decodes else vae.quant_conv
    try:
        inner = list(_network_passes(_uncompiled(network), decodes))
        outer = [] if quantizer is None else [_convolution(quantizer)]
    except _NotStockError:
        return None
    return [*outer, *inner] if decodes else [*inner, *outer]


def _network_passes(network: Any, decodes: bool) -> Iterator[Pass]:
    yield _convolution(network.conv_in)
    if decodes:
        yield from _middle_block(network.mid_block)
    for block in network.up_blocks if decodes else network.down_blocks:
        for resnet in block.resnets:
            yield from _residual_block(resnet)
        for resampler in (block.upsamplers if decodes else block.downsamplers) or ():
            yield _upsampler(resampler) if decodes else _downsampler(resampler)
    if not decodes:
        yield from _middle_block(network.mid_block)
    yield _normalized_convolution(network.conv_norm_out, network.conv_act, network.conv_out)


def _middle_block(block: Any) -> Iterator[Pass]:
    yield from _residual_block(block.resnets[0])
    for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
        if attention is not None:
            yield _attention(attention)
        yield from _residual_block(resnet)


def _residual_block(block: Any) -> Iterator[Pass]:
    block = _stock_block(block, "ResnetBlock2D")
    _require(block.upsample is None and block.downsample is None and block.time_emb_proj is None)
    _require(not (block.dropout.training and block.dropout.p))
    yield _normalized_convolution(
        block.norm1, block.nonlinearity, block.conv1, block=block, keeps_input=True
    )
    yield _normalized_convolution(
        block.norm2, block.nonlinearity, block.conv2, block=block, in_place=True
    )


def _normalized_convolution(norm: Any, activation: Any, layer: Any, **fields: Any) -> Pass:
    _require(isinstance(norm, nn.GroupNorm) and _filter_shape(layer)[2:] == (3, 3))
    return ConvolutionPass(
        module=layer, channels=_channels(layer), norm=norm, activation=activation, **fields
    )


def _attention(block: Any) -> Pass:
    block = _stock_block(block, "Attention")
    _require(_is_from_diffusers(block.processor, *_ATTENTION_PROCESSORS))
    _require(isinstance(block.group_norm, nn.GroupNorm))
    _require(block.spatial_norm is None and block.norm_q is None and block.norm_k is None)
    channels = block.group_norm.num_channels
    return AttentionPass(
        module=block, channels=(channels, channels), norm=block.group_norm, in_place=True
    )


def _convolution(layer: Any) -> Pass:
    size = _filter_shape(layer)[2]
    _require(size in (1, 3))
    return LocalPass(module=layer, channels=_channels(layer), context=(size // 2, size // 2))


def _upsampler(block: Any) -> Pass:
    block = _uncompiled(block)
    _require(_is_from_diffusers(block, "Upsample2D") and block.norm is None)
    channels = block.channels, block.out_channels
    return LocalPass(module=block, channels=channels, zoom=Fraction(2), context=(1, 1))


def _downsampler(block: Any) -> Pass:
    block = _uncompiled(block)
    _require(_is_from_diffusers(block, "Downsample2D") and block.norm is None)
    _require(block.padding == 0)  # Then it pads only the bottom and the right.
    channels = block.channels, block.out_channels
    return LocalPass(module=block, channels=channels, zoom=Fraction(1, 2), context=(0, 1))


def _stock_block(block: Any, class_name: str) -> Any:
    """Returns a block whose `forward` the passes may stand in for."""
    block = _uncompiled(block)
    _require(_is_from_diffusers(block, class_name))
    _require(not has_forward_hooks(block))
    if "forward" in vars(block):  # Our own fusions compute what the stock block does.
        owner = getattr(block.forward, "__self__", None)
        _require(type(owner).__module__.startswith("omni_core."))
    return block


def _filter_shape(layer: Any) -> tuple[int, ...]:
    shape = tuple(getattr(getattr(layer, "weight", None), "shape", ()))
    _require(len(shape) == 4)
    return shape


def _channels(layer: Any) -> tuple[int, int]:
    out_channels, in_channels, *_ = _filter_shape(layer)
    return in_channels, out_channels


def _is_from_diffusers(instance: object, *class_names: str) -> bool:
    instance_class = type(instance)
    return (
        instance_class.__module__.startswith("diffusers.")
        and instance_class.__name__ in class_names
    )


def _uncompiled(module: Any) -> Any:
    inner = unwrapped(module)
    _require(inner is module or not has_forward_hooks(module))
    return inner


def _require(condition: bool) -> None:
    if not condition:
        raise _NotStockError
