"""The ROCm backend's record. Importing it loads neither torch nor a vendor library."""

from omni_core.plugin import Backend, Default
from omni_rocm.probe import probe


def _platform() -> object:
    from omni_rocm.platform import RocmPlatform

    return RocmPlatform()


BACKEND = Backend(
    name="rocm",
    contract="1.0",
    device_type="cuda",
    priority=100,
    probe=probe,
    factory=_platform,
    defaults={"dtype": Default("bfloat16", "it runs on matrix cores, and keeps float32's range")},
)
