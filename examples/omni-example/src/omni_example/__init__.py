"""A third party's backend. Its device is the CPU, so that anyone can run it."""

from omni_core.plugin import Backend, Default, Finding


def _platform() -> object:
    from omni_example.platform import ExamplePlatform  # Only now is torch imported.

    return ExamplePlatform()


BACKEND = Backend(
    name="example",
    contract="1.1",
    device_type="cpu",
    priority=1,
    probe=lambda host: Finding(present=True, reason="every machine has a processor"),
    factory=_platform,
    defaults={"dtype": Default("float32", "its kernel takes nothing else")},
)
