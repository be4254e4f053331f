"""A discrete accelerator, simulated on the host, for tests that have no hardware.

    device = SimulatedDevice()
    with device.as_platform(), device.counting() as counts:
        Omni(model).generate("Hello")
    print(counts.launches.total(), counts.waits)

Its tensors are on the torch device "sim". It refuses to mix them with host tensors, counts
launches, waits and copies, replays graphs, and has a capacity. It says nothing about speed.
Starting it changes torch for the rest of the process, so give it a process of its own.
"""

from omni_core.testing.simulated.backend import BACKEND, REFERENCE_BACKEND, SimulatedPlatform
from omni_core.testing.simulated.counts import DeviceCounts
from omni_core.testing.simulated.device import SimulatedDevice
from omni_core.testing.simulated.launches import as_kernel
from omni_core.testing.simulated.stand_in import on_simulated_device

__all__ = [
    "BACKEND",
    "REFERENCE_BACKEND",
    "DeviceCounts",
    "SimulatedDevice",
    "SimulatedPlatform",
    "as_kernel",
    "on_simulated_device",
]
