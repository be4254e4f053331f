"""The CUDA backend's record. Importing it loads neither torch nor a vendor library."""

from omni_core.plugin import Backend, Default
from omni_cuda.probe import probe


def _platform() -> object:
    from omni_cuda.platform import CudaPlatform

    return CudaPlatform()


BACKEND = Backend(
    name="cuda",
    contract="1.0",
    device_type="cuda",
    priority=100,
    probe=probe,
    factory=_platform,
    defaults={"dtype": Default("bfloat16", "it runs on tensor cores, and keeps float32's range")},
)
