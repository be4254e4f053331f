"""No offload: every weight lives on the device."""

from collections.abc import Mapping

from torch import nn

from omni_core.api import OffloadStrategy, OmniError, Platform


class Resident(OffloadStrategy):
    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        device = platform.device()
        tensors = {t for part in components.values() for t in (*part.parameters(), *part.buffers())}
        needed = sum(tensor.nbytes for tensor in tensors if tensor.device.type != device.type)
        if needed and needed > (free := platform.memory()[0]):
            raise OmniError(
                f"The weights need {needed / 2**30:.1f} GiB, and {device} has {free / 2**30:.1f} "
                "GiB free. Free some memory, or choose a smaller dtype or another platform."
            )
        for part in components.values():
            part.to(device)
