"""Defines the Intel GPU backend's record. Importing it loads neither torch nor a vendor library."""

from omni_core.plugin import Backend
from omni_xpu.defaults import DEFAULTS
from omni_xpu.probe import probe


def _create_platform() -> object:
    from omni_xpu.platform import XpuPlatform

    return XpuPlatform()


BACKEND = Backend(
    name="xpu",
    contract="1.5",
    device_type="xpu",
    priority=100,
    probe=probe,
    factory=_create_platform,
    defaults=DEFAULTS,
    visibility_variable="ZE_AFFINITY_MASK",
    collective_backend="xccl",
)
