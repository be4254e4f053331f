"""Finds the modules that our operators can serve, and patches those instances.

The patches for torch's layers and for diffusers' common blocks are chosen here. Those for one
family's blocks come from its `fusions` table.
"""

from collections.abc import Mapping
from functools import singledispatch
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.config.settings import Settings
from omni_core.integrations.class_names import is_stock, table_name
from omni_core.integrations.fusions import common_blocks, convolutions, image_blocks, layers
from omni_core.integrations.fusions.base import Fusion, PatchChildren, is_ordinary
from omni_core.integrations.fusions.encoder_blocks import ENCODER_PATCHES
from omni_core.integrations.fusions.group_norms import GroupNormLayer
from omni_core.integrations.fusions.processors import TokenAttention
from omni_core.integrations.fusions.rotary import RotaryAttention, rotary_reader_of
from omni_core.integrations.graph_replay import GraphReplay
from omni_core.integrations.linear_layers import linear_patch
from omni_core.integrations.patch import Patch, Routing, patch_of
from omni_core.integrations.sdpa import AttentionScope
from omni_core.integrations.transformers_attention import InterfaceAttention, uses_interface
from omni_core.integrations.vae_kernels import VaePatch
from omni_core.internals.diffusers_models import gates_with_silu
from omni_core.internals.torch_modules import hooks_after_forward
from omni_core.internals.torch_pytree import tree_map_only
from omni_core.kernels.platforms import open_platform
from omni_core.plugin.families import family_table

ROUTING = "_omni_routing"
"""The attribute in which an optimized component keeps its `Routing`."""

# These are found by exact class name, so that subclasses keep their own forward.
_COMMON_DIFFUSERS_BLOCKS: dict[str, type[Patch]] = {
    "ResnetBlock2D": image_blocks.ResnetBlock,
    "Upsample2D": image_blocks.Upsample,
    "Downsample2D": image_blocks.Downsample,
    "SwiGLU": layers.ProjectedSwiGlu,
    "BasicTransformerBlock": common_blocks.BasicBlock,
    "Transformer2DModel": common_blocks.SpatialTransformer,
    "UNet2DModel": GraphReplay,
}
# These are patched only inside a module of diffusers, or one that a family's table lists.
_TORCH_LAYERS: dict[type, type[Patch]] = {
    nn.GroupNorm: GroupNormLayer,
    nn.RMSNorm: layers.RmsNormLayer,
}
_ATTENTION_SUFFIXES = ("Attention", "AttentionBlock", "Attn", "AttnBlock")


@singledispatch
def pipeline_of(obj: object) -> Any:
    """Returns the pipeline or model that `obj` stands for. The runtime registers `Omni` here."""
    return obj


def components(obj: object) -> dict[str, nn.Module]:
    """Returns the torch models of a pipeline or an Omni, by name. A model is its only component."""
    if isinstance(obj, nn.Module):
        return {type(obj).__name__: obj}
    members = getattr(pipeline_of(obj), "components", None)
    if not isinstance(members, dict):
        raise InputError(
            f"Expected a diffusers pipeline or a torch model, not a {type(obj).__name__}."
        )
    return {name: value for name, value in members.items() if isinstance(value, nn.Module)}


def route(obj: object, settings: Settings) -> None:
    """Patches every component of a pipeline or model, so that it offers its work to our kernels.

    A platform or a kernel that cannot be used is refused before anything changes.
    """
    routings = [(model, _routing_for(model, settings)) for model in components(obj).values()]
    for model, routing in routings:
        _patch_tree(model, "", None, routing, in_known_model=False)
        needs_hook = any(_passes_channels_last(module) for module in model.modules())
        if needs_hook and _restore_layout not in hooks_after_forward(model):
            model.register_forward_hook(_restore_layout)
        vars(model)[ROUTING] = routing


def route_linears(model: nn.Module, routing: Routing) -> None:
    """Patches only a model's linear layers, for an engine that handles attention by itself."""
    for module in model.modules():
        patch_class = linear_patch(module)
        if patch_class is None:
            continue
        if (patch := patch_of(module)) is not None:
            patch.refresh(routing)
        else:
            patch_class(module, "", routing).install()


def captured_components(models: Mapping[str, nn.Module]) -> list[str]:
    """Returns the names of the models that graph capture applies to. They may be skeletons."""
    return [
        name
        for name, model in models.items()
        if any(GraphReplay in (_family_entry(m), _diffusers_patch(m)) for m in model.modules())
    ]


def _routing_for(component: nn.Module, settings: Settings) -> Routing:
    """Returns a component's new routing, and refuses an unusable platform or attention kernel.

    What the settings leave open stays as an earlier call chose it.
    """
    previous: Routing = vars(component).get(ROUTING, Routing())
    named_platform = settings.platform if settings.was_argument("platform") else None
    graph_capture = previous.graph_capture
    if "graph_capture" in settings.sources:  # A backend's default for this stage counts too.
        graph_capture = settings.graph_capture
    routing = Routing(
        platform=named_platform or previous.platform or settings.platform,
        attention=settings.attention or previous.attention,
        graph_capture=graph_capture,
    )
    selector = open_platform(routing.platform)
    if routing.attention is not None:
        selector.named("attention", routing.attention)
    return routing


def _passes_channels_last(module: nn.Module) -> bool:
    """Returns whether a module may give channels-last tensors where its stock forward does not."""
    patch = patch_of(module)
    if not isinstance(patch, Fusion) or "convolution" not in patch.uses:
        return False
    is_inside_diffusers_module = bool(patch.role)  # Elsewhere, torch's layers keep their layout.
    return is_inside_diffusers_module or not _is_from_torch(module)


def _restore_layout(module: nn.Module, inputs: object, output: Any) -> Any:
    """Makes a model's pictures contiguous again, since callers may `.view` them."""
    if torch.compiler.is_compiling():
        return output
    return tree_map_only(Tensor, lambda x: x.contiguous() if x.ndim >= 4 else x, output)


def _patch_tree(
    module: nn.Module, name: str, parent: nn.Module | None, routing: Routing, in_known_model: bool
) -> bool:
    """Patches a module and all inside it. Returns whether it is, or holds, an attention module."""
    in_known_model = in_known_model or _is_known(module)
    holds_attention = False
    for child_name, child in module.named_children():
        if _patch_tree(child, child_name, module, routing, in_known_model):
            holds_attention = True

    patch = patch_of(module)
    if patch is not None:
        patch.refresh(routing)
    else:
        patch_class = (
            _family_patch(module, parent)
            or linear_patch(module)
            or _torch_layer_patch(module, in_known_model)
            or _diffusers_patch(module)
            or _transformers_patch(module)
            or _attention_patch(module, holds_attention)
        )
        if patch_class is not None:
            role = name if _is_from_diffusers(parent) else ""
            patch = patch_class(module, role, routing)
            patch.install()
    return holds_attention or isinstance(patch, AttentionScope)


def _family_patch(module: nn.Module, parent: nn.Module | None) -> type[Patch] | None:
    """Returns the patch that a family lists for the module, for its parent or for its processor."""
    entry = _family_entry(module)
    if isinstance(entry, type) and issubclass(entry, Patch):
        return entry
    parent_entry = _family_entry(parent)
    if isinstance(parent_entry, PatchChildren) and type(module) is parent_entry.child_class:
        return parent_entry.patch
    if _has_listed_processor(module):
        return RotaryAttention
    return None


def _torch_layer_patch(module: nn.Module, in_known_model: bool) -> type[Patch] | None:
    if type(module) is nn.Conv2d:
        is_plain_3x3 = module.kernel_size == (3, 3) and module.stride == (1, 1)
        return convolutions.LoneConvolution if is_plain_3x3 and is_ordinary(module) else None
    if type(module) is nn.Conv3d and convolutions.PrepaddedConvolution.fits(module):
        return convolutions.PrepaddedConvolution
    return _TORCH_LAYERS.get(type(module)) if in_known_model else None


def _diffusers_patch(module: nn.Module) -> type[Patch] | None:
    if VaePatch.fits(module):  # This one takes subclasses too.
        return VaePatch
    if not _is_from_diffusers(module):
        return None
    name = type(module).__name__
    # diffusers has several unlike classes of each of these three names.
    if name == "RMSNorm" and type(module).__module__ == "diffusers.models.normalization":
        return layers.RmsNormLayer
    if name == "FeedForward" and gates_with_silu(module):
        return layers.GatedFeedForward
    if name == "FeedForward" and type(module).__module__ == "diffusers.models.attention":
        return common_blocks.FeedForwardLayer
    if name == "Attention" and getattr(module, "group_norm", None) is not None:
        return image_blocks.PixelAttention
    if name == "Attention" and type(module).__module__ == "diffusers.models.attention_processor":
        return TokenAttention
    return _COMMON_DIFFUSERS_BLOCKS.get(name)


def _transformers_patch(module: nn.Module) -> type[Patch] | None:
    patch_class = ENCODER_PATCHES.get(table_name(type(module)))
    is_attention = patch_class is not None and issubclass(patch_class, InterfaceAttention)
    return None if is_attention and not uses_interface(module) else patch_class


def _attention_patch(module: nn.Module, holds_attention: bool) -> type[Patch] | None:
    """Returns the patch for a module of any library that looks like attention."""
    if _is_from_torch(module):
        return None
    has_processor = hasattr(module, "processor")
    if holds_attention and not has_processor:  # It only wraps one that is patched already.
        return None
    is_named_so = type(module).__name__.endswith(_ATTENTION_SUFFIXES)
    if is_named_so or (has_processor and hasattr(module, "set_processor")):
        return InterfaceAttention if uses_interface(module) else AttentionScope
    return None


def _family_entry(module: object) -> object:
    return family_table("fusions").get(table_name(type(module)))


def _has_listed_processor(module: nn.Module) -> bool:
    """Returns whether a family has listed a `RotaryReader` for the module's attention processor."""
    if _is_from_torch(module):
        return False
    processor = getattr(module, "processor", None)
    if rotary_reader_of(processor) is None:
        return False
    # Another class that uses a stock processor, such as a subclass, keeps its own forward.
    return _is_from_diffusers(module) or not is_stock(type(processor))


def _is_known(module: nn.Module) -> bool:
    """Returns whether the module is of diffusers, or a family has listed it or its processor."""
    if _is_from_diffusers(module):
        return True
    return _family_entry(module) is not None or _has_listed_processor(module)


def _is_from_diffusers(module: object) -> bool:
    return type(module).__module__.startswith("diffusers.")


def _is_from_torch(module: object) -> bool:
    return type(module).__module__.startswith("torch.")
