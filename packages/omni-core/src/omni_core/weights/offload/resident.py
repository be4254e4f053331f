"""No offload: every weight lives on the device."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from omni_core.api import OffloadStrategy, OmniError, Platform
from omni_core.config.values import in_bytes
from omni_core.weights.memory.free import free_on_device
from omni_core.weights.offload.group import ordinary_tensors
from omni_core.weights.offload.weight import is_elsewhere, tracked


class Resident(OffloadStrategy):
    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        check_room(components, platform)
        settle(components, platform.device())


def check_room(
    components: Mapping[str, nn.Module],
    platform: Platform,
    apart_from: Container[Tensor] = frozenset(),
) -> None:
    device = platform.device()
    tensors = {t for part in components.values() for t in (*part.parameters(), *part.buffers())}
    tensors = {t for t in tensors if t not in apart_from and not is_elsewhere(t)}
    needed = sum(t.nbytes for t in tensors if t.device.type != device.type)
    if needed and needed > (free := free_on_device(platform)):
        raise OmniError(
            f"The weights need {in_bytes(needed)}, and {device} has {in_bytes(free)} free. Use "
            "--offload auto (offload='auto'), or free some memory."
        )


def settle(components: Mapping[str, nn.Module], device: torch.device) -> None:
    """Moves all but the offloaded parameters. Buffers always live on the device."""
    with ordinary_tensors():
        for part in components.values():
            weights = tracked(part)
            if not weights:
                part.to(device)
                continue
            for weight in weights:
                if weight.group is None:
                    weight.settle(device)
            own = {weight.parameter for weight in weights}
            part._apply(lambda tensor, own=own: tensor if tensor in own else tensor.to(device))
