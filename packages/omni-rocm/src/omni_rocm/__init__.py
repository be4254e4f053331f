"""Defines the ROCm backend's record. Importing it loads neither torch nor a vendor library."""

from omni_core.plugin import Backend
from omni_rocm.defaults import DEFAULTS
from omni_rocm.probe import probe


def _create_platform() -> object:
    from omni_rocm.platform import RocmPlatform

    return RocmPlatform()


BACKEND = Backend(
    name="rocm",
    contract="1.5",
    device_type="cuda",
    priority=100,
    probe=probe,
    factory=_create_platform,
    defaults=DEFAULTS,
    visibility_variable="HIP_VISIBLE_DEVICES",
    # ROCR_VISIBLE_DEVICES is no fallback: it filters first, and HIP's numbers index what is left.
    visibility_fallbacks=("CUDA_VISIBLE_DEVICES",),
    collective_backend="nccl",
)
