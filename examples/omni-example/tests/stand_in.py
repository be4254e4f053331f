"""Runs the example backend on omni's simulated device, which notices a misplaced tensor."""

from contextlib import contextmanager

from omni_core.testing.simulated import on_simulated_device
from omni_example.platform import ExamplePlatform


@contextmanager
def stand_in():
    # These kernels are plain torch. If yours call a vendor's library, fake its functions here, each
    # wrapped in `omni_core.testing.simulated.as_kernel`.
    yield on_simulated_device(ExamplePlatform, "generic")
