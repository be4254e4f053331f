"""What each kind of VAE declares: its geometry, and its encoder and decoder as steps."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import InputError, VaeGeometry
from omni_core.vae.chain import Chain, Function, Step

IMAGE, H3 = "AutoencoderKL", "AutoencoderKLMiniMaxH3"
CAUSAL = ("AutoencoderKLWan", "AutoencoderKLQwenImage")

_SAME_AS_IMAGE = ("AutoencoderKLFlux2",)
_MAX_ATTENDED = 128 * 128
_HISTORY = 2
_DOUBLE, _HALF = Fraction(2), Fraction(1, 2)


def family(vae: nn.Module) -> str | None:
    for kind in type(vae).__mro__:
        if kind.__module__.startswith("diffusers.") and kind.__name__ in (IMAGE, H3, *CAUSAL):
            return kind.__name__
        if kind.__module__.startswith("diffusers.") and kind.__name__ in _SAME_AS_IMAGE:
            return IMAGE
        if vars(kind).keys() & {"_encode", "_decode"}:  # A subclass that computes something else.
            break
    return None


def streams(vae: Any) -> bool:
    """Whether it can decode a video a few frames at a time."""
    return family(vae) in (H3, *CAUSAL)


def geometry(vae: Any) -> VaeGeometry:
    if family(vae) == IMAGE:
        return VaeGeometry(spatial=2 ** (len(vae.config.block_out_channels) - 1))
    if family(vae) == H3:
        return VaeGeometry(
            spatial=vae.spatial_compression_ratio, temporal=vae.temporal_compression_ratio
        )
    spatial = 2 ** (len(vae.config.dim_mult) - 1) * (vae.config.get("patch_size") or 1)
    return VaeGeometry(spatial=spatial, temporal=4)


def chain_of(vae: Any, decodes: bool, opaque: bool = False) -> Chain:
    """For `IMAGE` and `CAUSAL`. A network that is not the stock one becomes a single step."""
    is_video, network = family(vae) != IMAGE, vae.decoder if decodes else vae.encoder
    stock = getattr(network, "_orig_mod", network)
    opaque = opaque or _is_hooked(network) or not all(map(_is_stock, _containers(stock)))
    if opaque:
        inner = [_opaque(vae, network, decodes, is_video)]
    else:
        inner = list((_causal_steps if is_video else _image_steps)(stock, decodes))
    quantizer = vae.post_quant_conv if decodes else vae.quant_conv
    outer = [] if quantizer is None else [_step(quantizer)]
    steps = [*outer, *inner] if decodes else [*inner, *outer]
    if is_video:
        patch = vae.config.get("patch_size") or 1
        steps = (
            [*steps, _to_pixels(steps[-1], patch)]
            if decodes
            else [_to_patches(steps[0], patch), *steps]
        )
    return Chain(
        steps=steps, geometry=geometry(vae), decodes=decodes, is_video=is_video, is_opaque=opaque
    )


def _containers(network: Any) -> Iterator[nn.Module]:
    """The modules whose forward the steps restate."""
    yield network
    blocks = [*getattr(network, "up_blocks", ()), *getattr(network, "down_blocks", ())]
    blocks.append(getattr(network, "mid_block", None))
    yield from (block for block in blocks if hasattr(block, "resnets"))


def _is_stock(module: nn.Module) -> bool:
    kind = type(module)
    names = ("Encoder", "Decoder", "UNetMidBlock2D", "UpDecoderBlock2D", "DownEncoderBlock2D")
    return (
        kind.__module__.startswith("diffusers.")
        and (kind.__name__ in names or kind.__name__.startswith(("Wan", "QwenImage")))
        and not ("forward" in vars(module) or _is_hooked(module))
    )


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _layers(module: nn.Module) -> list[Any]:
    return [m for m in module.modules() if isinstance(m, nn.Conv2d | nn.Conv3d | nn.Linear)]


def _step(module: Any, start: Callable[[], Function] | None = None, **changes: Any) -> Step:
    layers = _layers(module)
    inner = [m.weight.shape[1] for m in layers if m.weight.ndim == 5 and m.weight.shape[2] > 1]
    declared: dict[str, Any] = {
        "channels": (layers[0].weight.shape[1], layers[-1].weight.shape[0]),
        "reach": sum(m.weight.shape[-1] // 2 for m in layers if m.weight.ndim > 2),
        "history": _HISTORY * sum(inner),
        "copies": 3 if len(layers) > 1 else 1,
    }
    return Step(start=start or (lambda: module), **declared | changes)


def _image_steps(network: Any, decodes: bool) -> Iterator[Step]:
    def resnet(block: Any) -> Step:
        return _step(block, lambda: lambda x: block(x, None), normalizes=True)

    def middle(block: Any) -> Iterator[Step]:
        yield resnet(block.resnets[0])
        for attention, after in zip(block.attentions, block.resnets[1:], strict=True):
            if attention is not None:
                yield _step(attention, partial(partial, _attend, attention), reach=None, copies=6)
            yield resnet(after)

    def end(x: Tensor) -> Any:
        return network.conv_out(network.conv_act(network.conv_norm_out(x)))

    yield _step(network.conv_in)
    if decodes:
        yield from middle(network.mid_block)
    for block in network.up_blocks if decodes else network.down_blocks:
        yield from map(resnet, block.resnets)
        for resampler in (block.upsamplers if decodes else block.downsamplers) or ():
            yield _step(resampler, zoom=_DOUBLE if decodes else _HALF)
    if not decodes:
        yield from middle(network.mid_block)
    yield _step(network.conv_out, lambda: end, normalizes=True)


def _attend(attention: Any, x: Tensor) -> Any:
    """Time would grow with the square of the area. So a large picture is dealt into lattices, each
    an even sample of all of it, and a pixel attends to its own."""
    stride = math.ceil(math.sqrt(x.shape[-2] * x.shape[-1] / _MAX_ATTENDED))
    if stride == 1:
        return attention(x)
    output = torch.empty_like(x)
    for top, left in product(*(range(min(stride, side)) for side in x.shape[-2:])):
        lattice = (..., slice(top, None, stride), slice(left, None, stride))
        output[lattice] = attention(x[lattice].contiguous())
    return output


def _causal_steps(network: Any, decodes: bool) -> Iterator[Step]:
    yield _step(network.conv_in, partial(_remembering_layer, network.conv_in, lambda x: x))
    middle = _causal_block(network.mid_block)
    if decodes:
        yield middle
    for block in network.up_blocks if decodes else network.down_blocks:
        parts = (
            [*block.resnets, *(block.upsamplers or ())] if hasattr(block, "upsamplers") else [block]
        )
        yield from map(_causal_block, parts)
    if not decodes:
        yield middle

    def activate(x: Tensor) -> Any:
        return network.nonlinearity(network.norm_out(x))

    yield _step(network.conv_out, partial(_remembering_layer, network.conv_out, activate))


def _causal_block(block: Any) -> Step:
    inner = list(block.modules())
    mode = next((m.mode for m in inner if hasattr(m, "resample")), "")
    zoom = _DOUBLE if mode.startswith("up") else _HALF if mode.startswith("down") else Fraction(1)
    spatial = [m for m in _layers(block) if m is not getattr(block, "time_conv", None)]
    changes: dict[str, Any] = {"zoom": zoom, "time_zoom": zoom if "3d" in mode else Fraction(1)}
    if hasattr(block, "resample"):
        changes |= {"channels": tuple(spatial[0].weight.shape[1::-1]), "copies": 2}
    elif mode:
        changes["channels"] = block.resnets[0].in_dim, block.resnets[-1].out_dim
    if any(hasattr(m, "to_qkv") for m in inner):
        changes |= {"reach": None, "copies": 8}
    if hasattr(block, "to_qkv"):
        return _step(block, **changes)
    return _step(block, partial(_remembering, block, hasattr(block, "upsampler")), **changes)


def _remembering(block: Any, marks_first: bool) -> Function:
    """A block with a frame cache of its own, so that no tile sees another's."""
    cache, calls = [None] * sum(isinstance(m, nn.Conv3d) for m in block.modules()), 0

    def run(x: Tensor) -> Any:
        nonlocal calls
        calls += 1
        extra = {"first_chunk": calls == 1} if marks_first else {}
        return block(x, feat_cache=cache, feat_idx=[0], **extra)

    return run


def _remembering_layer(convolution: Any, prepare: Function) -> Function:
    past: Tensor | None = None

    def run(x: Tensor) -> Any:
        nonlocal past
        x = prepare(x)
        output, latest = convolution(x, past), x[:, :, -_HISTORY:]
        earlier = [] if past is None or latest.shape[2] == _HISTORY else [past[:, :, -1:]]
        past = torch.cat([*earlier, latest], dim=2)
        return output

    return run


def _opaque(vae: Any, network: Any, decodes: bool, is_video: bool) -> Step:
    config = vae.config
    levels = config.dim_mult if is_video else config.block_out_channels
    zoom = (_DOUBLE if decodes else _HALF) ** (len(levels) - 1)
    widest = 8 * (config.base_dim if is_video else levels[0])
    marks_first = decodes and family(vae) == CAUSAL[0]

    def run(function: Function, x: Tensor) -> Tensor:
        output = function(x)
        if abs(output.shape[-1] - x.shape[-1] * zoom) >= 1:
            raise InputError("This VAE's scale is not its configuration's. Turn tiling off.")
        return output

    return Step(
        start=lambda: partial(run, _remembering(network, marks_first) if is_video else network),
        channels=(1, widest) if decodes else (widest, 1),
        zoom=zoom,
        time_zoom=Fraction(4) ** (1 if decodes else -1) if is_video else Fraction(1),
    )


def _to_patches(after: Step, patch: int) -> Step:
    def run(x: Tensor) -> Tensor:
        # Wan numbers a patch's pixels by column.
        return functional.pixel_unshuffle(x.transpose(1, 2).mT, patch).mT.transpose(1, 2)

    channels = after.channels[0] // patch**2, after.channels[0]
    return Step(start=lambda: run, channels=channels, zoom=Fraction(1, patch))


def _to_pixels(before: Step, patch: int) -> Step:
    def run(x: Tensor) -> Tensor:
        return functional.pixel_shuffle(x.transpose(1, 2).mT, patch).mT.transpose(1, 2).clamp(-1, 1)

    channels = before.channels[1], 3
    return Step(start=lambda: run, channels=channels, zoom=Fraction(patch))
