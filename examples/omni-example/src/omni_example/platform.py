"""The platform, which hands the backend's kernels and offload strategy to omni."""

from collections.abc import Mapping, Sequence

from omni_core.api import Kernel, OffloadStrategy, Platform
from omni_example.attention import ATTENTION
from omni_example.offload import Swap
from omni_example.vae import VAE_DECODE


class ExamplePlatform(Platform):
    """Describes the device. What it does not override, such as memory and streams, is torch's."""

    device_type = "cpu"

    def kernels(self) -> Sequence[Kernel]:
        return [ATTENTION, VAE_DECODE]

    def offload_strategies(self) -> Mapping[str, type[OffloadStrategy]]:
        return {**super().offload_strategies(), "example.swap": Swap}
