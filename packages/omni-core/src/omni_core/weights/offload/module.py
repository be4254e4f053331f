"""The "module" offload strategy."""

from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Platform
from omni_core.api.offload import ComponentSize, OffloadEstimate
from omni_core.internals.torch_modules import unwrapped
from omni_core.internals.torch_pytree import tree_map_only
from omni_core.weights.offload.gate import Gate
from omni_core.weights.offload.group import WeightGroup, has_device_memory
from omni_core.weights.offload.grouped import Arguments, GroupedOffload
from omni_core.weights.offload.host import warn_if_unpinned
from omni_core.weights.offload.structure import blocks_of

_FIRST_VAE_LAYERS = ("post_quant_conv", "encoder.conv_in", "decoder.conv_in")


class ModuleOffload(GroupedOffload):
    """ModuleOffload keeps one component on the device at a time, until another is called."""

    _active: WeightGroup | None = None

    def estimate(self, component: ComponentSize, platform: Platform) -> OffloadEstimate:
        if self._is_offloaded(component.name, component.role):
            return OffloadEstimate(resident_bytes=0, running_bytes=component.total_bytes)
        return OffloadEstimate(resident_bytes=component.total_bytes, running_bytes=0)

    def describe(self, component: nn.Module) -> str | None:
        groups = [group for group in self.groups.get(component, ()) if group.weights]
        if not groups:
            return None
        return f"{self.options.name} offload, {groups[0].loads} loads"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, group: WeightGroup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not group.loaded:
            if self._active is not None:
                self._active.evict()
            self._active = group
            group.load()
        if not has_device_memory(self.platform):
            return args, kwargs
        # While its weights are away a model says that it is on the host, so inputs may be there.
        moved: Arguments = tree_map_only(Tensor, lambda x: x.to(group.device), (args, kwargs))
        return moved

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, group: WeightGroup) -> None:
        pass

    def before_vae(self, vae: nn.Module) -> None:
        self.enter(self.groups[vae][0], (), {})

    def _reset(self) -> None:
        self._active = None

    def _move_to_host(self, groups: list[WeightGroup]) -> None:
        super()._move_to_host(groups)
        if has_device_memory(self.platform) and self.options.pin_memory:
            warn_if_unpinned(groups, "Each component will load more slowly.")

    def _units_of(self, component: nn.Module, role: str | None) -> list[nn.Module]:
        return [component]

    def _add_gates(
        self, component: nn.Module, role: str | None, groups: dict[nn.Module, WeightGroup]
    ) -> None:
        if role is None and component not in groups:
            return
        # A resident component gets an empty group, so that calling it evicts the active one.
        group = groups.get(component) or WeightGroup([], self.platform)
        self.groups[component] = [group]
        if role != "vae":
            Gate.attach(component, self, group)
        if group.weights:
            for module in _entry_modules(unwrapped(component), role):
                Gate.attach(module, self, group)


def _entry_modules(model: nn.Module, role: str | None) -> list[nn.Module]:
    """Returns the submodules through which a pipeline may enter a model without its `forward`.

    Some pipelines call a text encoder's layers, or a VAE's inner encode method.
    """
    if role == "vae":
        return [module for name, module in model.named_modules() if name in _FIRST_VAE_LAYERS]
    children = [child for child in model.children() if list(child.parameters())]
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    blocks = [] if role == "dit" else blocks_of(model)
    return [*children, *embeddings, *blocks]
