"""An example of a vendor's backend. Its device is the CPU, so that anyone can run it.

Every `omni` command imports this file, so it imports no torch. The rest of the package is imported
only when the backend is chosen.
"""

from omni_core.plugin import Backend, Default, Finding, Host


def probe(host: Host) -> Finding:
    """Says whether the hardware is here. A real backend would look at `host`'s device files."""
    return Finding(present=True, reason="every machine has a processor")


def create_platform() -> object:
    """Imports the implementation, and with it torch."""
    from omni_example.platform import ExamplePlatform

    return ExamplePlatform()


BACKEND = Backend(
    name="example",
    contract="1.4",
    device_type="cpu",
    priority=1,
    probe=probe,
    factory=create_platform,
    stages={"diffusion": "omni_example.stage:OneSampleAtATime"},
    defaults={
        "dtype": Default("float32", "its kernels take nothing else"),
        "offload": Default("example.swap", "its device holds one component at a time"),
        "step_timeout": Default(3600, "its kernels are plain, and so are slow"),
    },
)
