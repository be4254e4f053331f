"""Defines the Ascend backend's record. Importing it loads neither torch nor a vendor library."""

from omni_core.plugin import Backend
from omni_npu.defaults import DEFAULTS
from omni_npu.probe import VISIBILITY, probe


def _create_platform() -> object:
    from omni_npu.platform import NpuPlatform

    return NpuPlatform()


BACKEND = Backend(
    name="npu",
    contract="1.5",
    device_type="npu",
    priority=100,
    probe=probe,
    factory=_create_platform,
    defaults=DEFAULTS,
    visibility_variable=VISIBILITY,
    collective_backend="hccl",
)
