"""The backends of the simulated device. No entry point names them until a test asks."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from omni_core.api import Kernel, OmniError, Platform
from omni_core.internals import python_device
from omni_core.kernels.platforms import forget_backends
from omni_core.plugin import Backend, Default, Finding
from omni_core.plugin.discovery import BACKEND_GROUP
from omni_core.testing.simulated.kernels import simulated_kernels
from omni_core.testing.simulated.memory import DEVICE_TYPE, host_alias
from omni_core.testing.simulated.operators import register_operators
from omni_core.testing.simulated.torch_module import DEVICE_MODULE

_OLDEST_TORCH = "2.10"


@cache
def install_device() -> None:
    """Adds the device to torch, for the rest of this process."""
    if torch.__version__ < _OLDEST_TORCH:  # torch's own class compares them as versions.
        raise OmniError(
            f"The simulated device needs torch {_OLDEST_TORCH}, and this is {torch.__version__}."
        )
    if other := python_device.custom_device_name():
        raise OmniError(
            f"The simulated device needs torch's one slot for a custom device, which {other!r} "
            "has taken. Set TORCH_DEVICE_BACKEND_AUTOLOAD=0, and do not import its package."
        )
    python_device.register_device(DEVICE_TYPE, DEVICE_MODULE)
    python_device.replace_allocator_calls(DEVICE_TYPE, host_alias)
    register_operators()


class SimulatedPlatform(Platform):
    """The SimulatedPlatform has the simulated device, with streams, pinned memory and graphs."""

    device_type = DEVICE_TYPE
    graph_class = "Graph"

    def __init__(self, kernels: Sequence[Kernel] = ()) -> None:
        install_device()
        self._kernels = kernels

    def device(self) -> torch.device:
        return torch.device(DEVICE_TYPE, 0)

    def architecture(self) -> str:
        return "simulated"

    def kernels(self) -> Sequence[Kernel]:
        return self._kernels


BACKEND = Backend(
    name="simulated",
    contract="1.5",
    device_type=DEVICE_TYPE,
    priority=1000,
    probe=lambda host: Finding(present=True, reason="it is simulated, and is not hardware"),
    factory=lambda: SimulatedPlatform(simulated_kernels()),
    defaults={
        "dtype": Default("bfloat16", "as on most accelerators"),
        "enable_prefix_caching": Default(True, "as on most accelerators"),
        "graph_capture": Default(True, "a graph is one launch"),
    },
    visibility_variable="OMNI_SIMULATED_VISIBLE_DEVICES",
)
REFERENCE_BACKEND = replace(
    BACKEND, name="simulated-reference", priority=999, factory=SimulatedPlatform
)
"""The same device with no kernels but the reference, as a new vendor's backend begins."""


@contextmanager
def discoverable() -> Iterator[None]:
    """Installs both backends for this process and those that it starts, until the block ends."""
    with TemporaryDirectory(prefix="omni-simulated-") as folder:
        package = Path(folder, "omni_simulated-0.dist-info")
        package.mkdir()
        (package / "METADATA").write_text("Name: omni-simulated\nVersion: 0\n")
        (package / "entry_points.txt").write_text(
            f"[{BACKEND_GROUP}]\n"
            f"{BACKEND.name} = {__name__}:BACKEND\n"
            f"{REFERENCE_BACKEND.name} = {__name__}:REFERENCE_BACKEND\n"
        )
        search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
        sys.path.append(folder)
        forget_backends()
        try:
            with variable_set("PYTHONPATH", search_path):
                yield
        finally:
            sys.path.remove(folder)
            forget_backends()


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Sets one environment variable until the block ends."""
    earlier = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if earlier is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = earlier
