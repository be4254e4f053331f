"""Checks a backend's record, its defaults, its kernels' declarations and its platform."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from omni_core.api import Captured
from omni_core.config.defaults import problems_with_defaults
from omni_core.config.settings import resolve
from omni_core.plugin import Default, Host
from omni_core.testing.subject import Subject, counted, expect, failing_as
from omni_core.weights.offload.choice import check_name

_LOAD_AND_PROBE = """
from importlib.metadata import entry_points
from omni_core.plugin import Host
for entry in entry_points(group="omni.backends", name=sys.argv[1]):
    entry.load().probe(Host())
"""
_CHILD_TIMEOUT = 120


def imports_torch(program: str, argument: str) -> bool:
    """Returns whether a program imports torch in a new interpreter. It may read `sys.argv[1]`."""
    source = f"import sys\n{program}\nprint('torch' in sys.modules)"
    command = [sys.executable, "-P", "-c", source, argument]
    child = subprocess.run(command, capture_output=True, text=True, timeout=_CHILD_TIMEOUT)
    last_error_line = child.stderr.strip().rpartition("\n")[2]
    expect(child.returncode == 0, f"it does not load in a new interpreter: {last_error_line}")
    return child.stdout.split()[-1] == "True"


def _check_record(subject: Subject) -> str:
    backend = subject.record
    expect(not imports_torch(_LOAD_AND_PROBE, backend.name), "loading and probing it imports torch")
    with tempfile.TemporaryDirectory() as empty:
        finding = backend.probe(Host(root=Path(empty), environment={}, distributions={}))
    expect(finding.reason, "its probe gives no reason")
    if backend.device_type != "cpu":
        expect(not finding.present, "its probe finds a device on an empty host")
        expect(finding.remedy, "its probe gives no remedy for an absent device")
    return f"contract {backend.contract}"


def _check_defaults(subject: Subject) -> str:
    defaults = subject.record.defaults
    for key, default in defaults.items():
        expect(isinstance(default, Default) and default.reason, f"its {key!r} has no reason")
    problems = problems_with_defaults(defaults)
    expect(not problems, " ".join(problems))
    for name, default in defaults.items():
        if default.value is not None:
            with failing_as(f"its default {name!r}"):
                _check_names_in_default(name.partition(".")[0], default.value, subject)
    return ", ".join(defaults) or "none"


def _check_names_in_default(key: str, value: object, subject: Subject) -> None:
    """Fails if a default names a kernel or an offload strategy that the platform lacks."""
    if key == "kernel_order":
        listed = value if isinstance(value, tuple | list) else [value]
        unknown_kernels = set(listed) - {kernel.name for kernel in subject.platform.kernels()}
        expect(not unknown_kernels, f"it names {unknown_kernels}, which the backend does not have")
    elif key == "attention":
        subject.selector.named("attention", str(value))
    elif key == "offload":
        check_name(resolve({"offload": value}), subject.platform)


def _check_declarations(subject: Subject) -> str:
    kernels = subject.platform.kernels()
    identities = {(kernel.operator, kernel.name) for kernel in kernels}
    expect(len(identities) == len(kernels), "two kernels of one operator share a name")
    for kernel in kernels:
        expect(kernel.name != "reference", "the name 'reference' is the core's")
        expect(kernel.limits.dtypes, f"{kernel.name} declares no dtype")
        expect(kernel.limits.segments or not kernel.limits.packed, f"{kernel.name} needs segments")
    return counted(len(kernels), "kernel")


def _check_platform(subject: Subject) -> str:
    platform = subject.platform
    expect(subject.device.type == subject.selector.backend.device_type, "its device types differ")
    expect(platform.device_count() > 0, "it has no device")
    expect(platform.architecture(), "it has no architecture")
    free, total = platform.memory()
    expect(0 < free <= total, f"it has {free} of {total} bytes free")

    source = platform.pin(torch.arange(1 << 20, dtype=torch.float32))
    with platform.stream():
        on_device = source.to(subject.device, non_blocking=True)
        copied = platform.event()
    copied.wait()
    doubled = on_device * 2
    platform.event().synchronize()
    expect(torch.equal(doubled.cpu(), source * 2), "work did not wait for an event")
    platform.synchronize()
    return f"{platform.architecture()}: memory, pinning, streams and events"


def _check_graphs(subject: Subject) -> str:
    if not resolve({}, subject.record.defaults).graph_capture:
        return "capture is off by default"
    double = Captured(lambda x: x * 2, subject.platform)
    inputs = [torch.full((8,), float(number), device=subject.device) for number in range(1, 6)]
    outputs = [double(x) for x in inputs]
    # The first call warms up and the second captures, so three of the five are replays.
    expect(double.replays == 3, f"it did not replay: {double.failure}")
    for x, output in zip(inputs, outputs, strict=True):
        is_right = torch.equal(output, x * 2)
        expect(is_right, "a replay gave a wrong output, or overwrote an earlier one")
    return "captured and replayed"


CHECKS = {
    "record": _check_record,
    "defaults": _check_defaults,
    "declarations": _check_declarations,
    "platform": _check_platform,
    "graphs": _check_graphs,
}
