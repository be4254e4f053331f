"""Defines the CUDA backend's record. Importing it loads neither torch nor a vendor library."""

from omni_core.plugin import Backend
from omni_cuda.defaults import DEFAULTS
from omni_cuda.probe import VISIBILITY, probe


def _create_platform() -> object:
    from omni_cuda.platform import CudaPlatform

    return CudaPlatform()


BACKEND = Backend(
    name="cuda",
    contract="1.5",
    device_type="cuda",
    priority=100,
    probe=probe,
    factory=_create_platform,
    defaults=DEFAULTS,
    visibility_variable=VISIBILITY,
    collective_backend="nccl",
)
