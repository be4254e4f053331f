"""The record of the `reference` backend, which registers as any other backend does."""

from omni_core.plugin import Backend, Default, Finding


def _create_platform() -> object:
    from omni_core.kernels.reference import ReferencePlatform  # Only now is torch imported.

    return ReferencePlatform()


REFERENCE = Backend(
    name="reference",
    contract="1.0",
    device_type="cpu",
    priority=0,
    probe=lambda host: Finding(present=True, reason="pure torch, built into omni-core"),
    factory=_create_platform,
    defaults={"dtype": Default("float32", "half precision is slow on most processors")},
)
