"""An offload strategy for a device that holds one large component at a time."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from omni_core.api import ComponentSize, OffloadEstimate, OffloadStrategy, Platform


class Swap(OffloadStrategy):
    """Copies a component to the device when it is called, and drops the one that was there."""

    abilities = frozenset({"components", "lora", "step_cache"})

    def __init__(self) -> None:
        self.hooks: dict[nn.Module, RemovableHandle] = {}
        self.on_device: nn.Module | None = None
        self.host_copies: dict[Tensor, Tensor] = {}
        """The host's copy of each weight of the component that is on the device."""
        self.swaps = 0

    def is_swapped(self, name: str) -> bool:
        """Returns whether omni asked for this component to be offloaded."""
        return self.options.components is None or name in self.options.components

    def refusal(self, components: Mapping[str, nn.Module], platform: Platform) -> str | None:
        # Swapping relies on a hook of `forward`, which a VAE's `decode` does not go through.
        for name, component in components.items():
            if self.is_swapped(name) and hasattr(component, "decode"):
                return f"it would not notice a call to {name}.decode"
        return None

    def estimate(self, component: ComponentSize, platform: Platform) -> OffloadEstimate:
        if self.is_swapped(component.name):
            return OffloadEstimate(resident_bytes=0, running_bytes=component.total_bytes)
        return OffloadEstimate(resident_bytes=component.total_bytes, running_bytes=0)

    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        self.device = platform.device()
        for name, component in components.items():
            if self.is_swapped(name):
                component.to("cpu")
                self.hooks[component] = component.register_forward_pre_hook(self.swap_in)
            else:
                component.to(self.device)

    def uninstall(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        self.swap_out()
        for component in components.values():
            if component in self.hooks:
                self.hooks.pop(component).remove()

    def describe(self, component: nn.Module) -> str | None:
        if component not in self.hooks:
            return None
        return f"{self.options.name} offload, swaps so far: {self.swaps}"

    def swap_in(self, component: nn.Module, inputs: object) -> None:
        """Makes this the component that is on the device. torch calls it before each `forward`."""
        if component is self.on_device:
            return
        self.swap_out()
        for weight in (*component.parameters(), *component.buffers()):
            self.host_copies[weight] = weight.data
            weight.data = weight.data.to(self.device, copy=True)
        self.on_device = component
        self.swaps += 1

    def swap_out(self) -> None:
        """Frees the device. Nothing is copied back, since inference changes no weight."""
        for weight, host_copy in self.host_copies.items():
            weight.data = host_copy
        self.host_copies.clear()
        self.on_device = None
