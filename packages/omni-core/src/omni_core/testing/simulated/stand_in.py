"""Puts a vendor's platform on the simulated device, for a stand-in to yield."""

from omni_core.api import Platform
from omni_core.testing.simulated.backend import SimulatedPlatform, install_device

# These would reach the vendor's runtime. Its kernels, layouts and offload strategies stay its own.
_DEVICE_MEMBERS = (
    *("device_type", "graph_class", "confirm", "device_count", "device", "memory"),
    *("synchronize", "stream", "event", "pin", "capture"),
)


def on_simulated_device(platform_class: type[Platform], architecture: str) -> Platform:
    """Returns a platform of that class whose device is the simulated one.

    Its kernels are given simulated tensors, so the fakes that they call should be made with
    `as_kernel`. This changes torch for the rest of the process.
    """
    install_device()
    members = {name: getattr(SimulatedPlatform, name) for name in _DEVICE_MEMBERS}
    members["architecture"] = lambda self: architecture
    platform: Platform = type(f"Simulated{platform_class.__name__}", (platform_class,), members)()
    return platform
