"""Puts the weights that are not offloaded on the device."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from omni_core.api import OffloadStrategy, OmniError, Platform
from omni_core.config.values import format_bytes
from omni_core.internals.torch_modules import map_tensors
from omni_core.weights.memory.free import free_on_device
from omni_core.weights.offload import on_demand
from omni_core.weights.offload.weight import is_elsewhere, ordinary_tensors, tracked


class Resident(OffloadStrategy):
    """Resident is what `offload: none` does: every weight lives on the device."""

    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        check_room(components, platform)
        settle(components, platform.device())


def check_room(
    components: Mapping[str, nn.Module],
    platform: Platform,
    apart_from: Container[Tensor] = frozenset(),
) -> None:
    """Raises unless the device has room for this rank's tensors that are not on it yet."""
    device = platform.device()
    tensors: set[Tensor] = set()
    for component in components.values():
        tensors.update(component.parameters(), component.buffers())
    tensors -= on_demand.parameters_of(*components.values())
    needed = sum(
        tensor.nbytes
        for tensor in tensors
        if tensor.device.type != device.type
        and tensor not in apart_from
        and not is_elsewhere(tensor)
    )
    if needed == 0:
        return
    free = free_on_device(platform)
    if needed > free:
        raise OmniError(
            f"The weights need {format_bytes(needed)}, and {device} has {format_bytes(free)} "
            "free. Use --offload auto (offload='auto'), or free some memory."
        )


def settle(components: Mapping[str, nn.Module], device: torch.device) -> None:
    """Moves all buffers, and all parameters that are not offloaded, to the device."""
    with ordinary_tensors():
        for component in components.values():
            _settle_component(component, device)


def _settle_component(component: nn.Module, device: torch.device) -> None:
    weights = tracked(component)
    if not weights:
        component.to(device)
        return
    for weight in weights:
        if weight.group is None:
            weight.settle(device)
    placed = {weight.parameter for weight in weights}
    map_tensors(component, lambda tensor: tensor if tensor in placed else tensor.to(device))
