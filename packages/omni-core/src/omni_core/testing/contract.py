"""Checks a backend's record and platform."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from omni_core.api import Captured
from omni_core.config.settings import resolve
from omni_core.kernels import reference
from omni_core.plugin import Default, Host
from omni_core.testing.subject import Subject, expect

_DISCOVER = """
import sys
from importlib.metadata import entry_points
from omni_core.plugin import Host
for entry in entry_points(group="omni.backends", name=sys.argv[1]):
    entry.load().probe(Host())
print("torch" in sys.modules)
"""


def record(subject: Subject) -> str:
    backend = subject.record
    command = [sys.executable, "-P", "-c", _DISCOVER, backend.name]
    imported = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    expect(imported.stdout.split()[-1] == "False", "loading and probing it imports torch")
    with tempfile.TemporaryDirectory() as empty:
        finding = backend.probe(Host(root=Path(empty), environment={}, distributions={}))
    expect(finding.reason, "its probe gives no reason")
    if backend.device_type != "cpu":
        expect(not finding.present, "its probe finds a device on an empty host")
        expect(finding.remedy, "its probe gives no remedy for an absent device")
    for name, default in backend.defaults.items():
        expect(isinstance(default, Default) and default.reason, f"its {name!r} has no reason")
    resolve({}, backend.defaults)
    return f"contract {backend.contract}, {len(backend.defaults)} defaults"


def declarations(subject: Subject) -> str:
    kernels = subject.platform.kernels()
    identities = {(kernel.operator, kernel.name) for kernel in kernels}
    expect(len(identities) == len(kernels), "two kernels of one operator share a name")
    for kernel in kernels:
        expect(kernel.name != "reference", "the name 'reference' is the core's")
        expect(kernel.operator in reference.KERNELS, f"{kernel.name} has an unknown operator")
        expect(kernel.limits.dtypes, f"{kernel.name} declares no dtype")
        expect(kernel.limits.segments or not kernel.limits.packed, f"{kernel.name} needs segments")
    for setting, default in subject.record.defaults.items():
        if setting.partition(".")[0] == "kernel_order":
            listed = default.value if isinstance(default.value, tuple | list) else [default.value]
            strays = set(listed) - {kernel.name for kernel in kernels}
            expect(not strays, f"its {setting} names {strays}, which it does not have")
    return f"{len(kernels)} kernel{'s' * (len(kernels) != 1)}"


def platform(subject: Subject) -> str:
    own = subject.platform
    expect(subject.device.type == subject.selector.backend.device_type, "its device types differ")
    expect(own.device_count() > 0 and own.architecture(), "it has no device or no architecture")
    free, total = own.memory()
    expect(0 < free <= total, f"it has {free} of {total} bytes free")

    source = own.pin(torch.arange(1 << 20, dtype=torch.float32))
    with own.stream():
        copy = source.to(subject.device, non_blocking=True)
        copied = own.event()
    copied.wait()
    doubled = copy * 2
    own.event().synchronize()
    expect(torch.equal(doubled.cpu(), source * 2), "work did not wait for an event")
    own.synchronize()
    return f"{own.architecture()}: memory, pinning, streams and events"


def graphs(subject: Subject) -> str:
    if not resolve({}, subject.record.defaults).graph_capture:
        return "capture is off by default"
    double = Captured(lambda x: x * 2, subject.platform)
    inputs = [torch.full((8,), float(n), device=subject.device) for n in range(1, 6)]
    outputs = [double(x) for x in inputs]
    expect(double.replays == 3, f"it did not replay: {double.failure}")
    kept = all(torch.equal(output, x * 2) for output, x in zip(outputs, inputs, strict=True))
    expect(kept, "a replay gave a wrong output, or overwrote an earlier one")
    return "captured and replayed"


CHECKS = (record, declarations, platform, graphs)
