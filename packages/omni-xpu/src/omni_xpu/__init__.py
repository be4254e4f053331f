"""The Intel GPU backend's record. Importing it loads neither torch nor a vendor library."""

from omni_core.plugin import Backend, Default
from omni_xpu.probe import probe


def _platform() -> object:
    from omni_xpu.platform import XpuPlatform

    return XpuPlatform()


BACKEND = Backend(
    name="xpu",
    contract="1.0",
    device_type="xpu",
    priority=100,
    probe=probe,
    factory=_platform,
    defaults={
        "dtype": Default("bfloat16", "it runs on the matrix engines, and keeps float32's range")
    },
)
