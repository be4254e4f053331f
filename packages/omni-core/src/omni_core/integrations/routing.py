"""Finds the modules that our operators can serve, and patches those instances."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from omni_core.api import InputError
from omni_core.config.settings import Settings
from omni_core.integrations.cast_weights import CastOnce
from omni_core.integrations.fusions import image_blocks, layers, transformer_blocks, video_blocks
from omni_core.integrations.fusions.base import Fusion, is_ordinary
from omni_core.integrations.fusions.group_norms import GroupNormLayer
from omni_core.integrations.fusions.rotary import FAMILIES, RotaryAttention
from omni_core.integrations.graph_replay import GraphReplay
from omni_core.integrations.patch import Patch, Routing, patch_of
from omni_core.integrations.sdpa import AttentionScope
from omni_core.integrations.transformers_attention import InterfaceAttention, uses_interface
from omni_core.kernels.platforms import open_platform

ROUTING = "_omni_routing"

# By exact class name, so that subclasses keep their own forward and diffusers need not be imported.
_DIFFUSERS_BLOCKS: dict[str, type[Patch]] = {
    "ResnetBlock2D": image_blocks.ResnetBlock,
    "Upsample2D": image_blocks.Upsample,
    "Downsample2D": image_blocks.Downsample,
    **{f"{name}ResidualBlock": video_blocks.CausalResidualBlock for name in video_blocks.FAMILIES},
    **{f"{name}CausalConv3d": video_blocks.CausalConvolution for name in video_blocks.FAMILIES},
    "SwiGLU": layers.ProjectedSwiGlu,
    "Flux2SwiGLU": layers.SplitSwiGlu,
    "MiniMaxH3VideoAttention": transformer_blocks.H3DecoderAttention,
    "MiniMaxH3VideoTransformerBlock": transformer_blocks.H3DecoderBlock,
    "MiniMaxH3TransformerBlock": transformer_blocks.H3Block,
    "WanTransformerBlock": transformer_blocks.WanBlock,
    # Short calls, repeated with the same shapes, that never wait for the device.
    "MiniMaxH3VideoViTDecoder3d": GraphReplay,
    "UNet2DModel": GraphReplay,
}
_TORCH_LAYERS: dict[type, type[Patch]] = {
    nn.GroupNorm: GroupNormLayer,
    nn.Linear: CastOnce,
    nn.RMSNorm: layers.RmsNormLayer,
}
_RESAMPLERS = [f"{name}Resample" for name in video_blocks.FAMILIES]


def route(obj: object, settings: Settings) -> None:
    plans = []
    for component in components(obj).values():
        earlier = vars(component).get(ROUTING, Routing())
        named = settings.platform if settings.was_argument("platform") else None
        routing = Routing(
            named or earlier.platform or settings.platform,
            settings.attention or earlier.attention,
            settings.graph_capture
            if settings.was_given("graph_capture")
            else earlier.graph_capture,
        )
        selector = open_platform(routing.platform)
        if routing.attention is not None:
            selector.named("attention", routing.attention)
        plans.append((component, routing))
    for component, routing in plans:
        _patch_tree(component, "", None, routing, in_diffusers=False)
        fused = any(_passes_channels_last(module) for module in component.modules())
        if fused and _restore_layout not in component._forward_hooks.values():
            component.register_forward_hook(_restore_layout)
        vars(component)[ROUTING] = routing


def _passes_channels_last(module: nn.Module) -> bool:
    patch = patch_of(module)
    convolves = isinstance(patch, Fusion) and "convolution" in patch.uses
    return bool(patch and convolves and (patch.role or _diffusers_class(module)))


def _restore_layout(module: nn.Module, inputs: object, output: Any) -> Any:
    """Callers may `.view` what a model returns."""
    if torch.compiler.is_compiling():
        return output
    return tree_map_only(Tensor, lambda x: x.contiguous() if x.ndim >= 4 else x, output)


def components(obj: object) -> dict[str, nn.Module]:
    if isinstance(obj, nn.Module):
        return {type(obj).__name__: obj}
    parts = getattr(getattr(obj, "_pipeline", obj), "components", None)  # An Omni has one.
    if not isinstance(parts, dict):
        raise InputError(
            f"Expected a diffusers pipeline or a torch model, not a {type(obj).__name__}."
        )
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def _patch_tree(
    module: nn.Module, name: str, parent: nn.Module | None, routing: Routing, in_diffusers: bool
) -> bool:
    """Returns whether the module is, or holds, an attention module."""
    in_diffusers = in_diffusers or bool(_diffusers_class(module))
    inner = [
        _patch_tree(child, own, module, routing, in_diffusers)
        for own, child in module.named_children()
    ]
    layer = _TORCH_LAYERS.get(type(module)) if in_diffusers else None
    patch = patch_of(module)
    if patch is not None:
        patch.refresh(routing)
    elif kind := layer or _pattern(module, parent, holds_attention=any(inner)):
        patch = kind(module, name if _diffusers_class(parent) else "", routing)
        patch.install()
    return any(inner) or isinstance(patch, AttentionScope)


def _pattern(module: Any, parent: nn.Module | None, holds_attention: bool) -> type[Patch] | None:
    kind = type(module)
    if kind is nn.Conv2d:
        wanted = module.kernel_size == (3, 3) and module.stride == (1, 1) and is_ordinary(module)
        return image_blocks.LoneConvolution if wanted else None
    if kind is nn.Conv3d and video_blocks.PrepaddedConvolution.fits(module):
        return video_blocks.PrepaddedConvolution
    if kind is nn.Sequential and _diffusers_class(parent) in _RESAMPLERS:
        return video_blocks.FrameResample
    if (name := _diffusers_class(module)) in _DIFFUSERS_BLOCKS:
        return _DIFFUSERS_BLOCKS[name]
    if name == "RMSNorm" and kind.__module__ == "diffusers.models.normalization":
        return layers.RmsNormLayer
    if name == "FeedForward" and hasattr(module, "_forward_silu_gating"):
        return layers.GatedFeedForward
    if name and _diffusers_class(getattr(module, "processor", None)) in FAMILIES:
        return RotaryAttention
    if name == "Attention" and getattr(module, "group_norm", None) is not None:
        return image_blocks.PixelAttention
    if kind.__module__.startswith("torch.") or (
        holds_attention and not hasattr(module, "processor")
    ):
        return None
    if kind.__name__.endswith(("Attention", "AttentionBlock", "Attn", "AttnBlock")) or (
        hasattr(module, "processor") and hasattr(module, "set_processor")
    ):
        return InterfaceAttention if uses_interface(module) else AttentionScope
    return None


def _diffusers_class(module: object) -> str:
    return type(module).__name__ if type(module).__module__.startswith("diffusers.") else ""
