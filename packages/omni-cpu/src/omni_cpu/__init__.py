"""Defines the CPU backend's record. Importing it loads neither torch nor the compiled kernels."""

from omni_core.plugin import Backend, Default, Finding


def _create_platform() -> object:
    from omni_cpu.platform import CpuPlatform

    return CpuPlatform()


BACKEND = Backend(
    name="cpu",
    contract="1.5",
    device_type="cpu",
    priority=10,
    probe=lambda host: Finding(present=True, reason="every machine has a processor"),
    factory=_create_platform,
    defaults={"dtype": Default("float32", "the kernels are float32")},
)
