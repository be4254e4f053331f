"""The Ascend NPU backend's record. Importing it loads neither torch nor a vendor library."""

from omni_core.plugin import Backend, Default
from omni_npu.probe import probe


def _platform() -> object:
    from omni_npu.platform import NpuPlatform

    return NpuPlatform()


BACKEND = Backend(
    name="npu",
    contract="1.0",
    device_type="npu",
    priority=100,
    probe=probe,
    factory=_platform,
    defaults={"dtype": Default("bfloat16", "it runs on the cube units, and keeps float32's range")},
)
