"""`omni doctor` shows each installed backend, and tests those whose hardware is here.

It imports no torch, so a backend that hangs or crashes does so in a child process.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from omni_core.config.settings import requested_platform
from omni_core.plugin import Host, InputError, OmniError
from omni_core.plugin.choice import choose, missing_backends
from omni_core.plugin.discovery import Candidate, discover

_MAX_TIMEOUT = 3600
_SECONDS_TO_DIE = 2


def run(arguments: Namespace) -> int:
    """Prints the report. Returns 1 if omni would find no working backend to run on."""
    if not 0 < arguments.timeout <= _MAX_TIMEOUT:
        raise InputError(
            f"--timeout must be over 0 and up to {_MAX_TIMEOUT}, not {arguments.timeout}."
        )
    host = Host()
    requested = requested_platform(arguments.platform)
    candidates = discover(host)
    selected = error = None
    try:
        selected = choose(candidates, host, requested)
    except OmniError as failure:
        if requested and isinstance(failure, InputError):
            raise
        error = str(failure)
    backends = [_examine(candidate, arguments.timeout) for candidate in candidates]
    if selected and not backends[candidates.index(selected)]["available"]:
        error = f"Backend {selected.name!r} would be selected, but it failed its self-test."
    report = {
        "selected": selected.name if selected and not error else None,
        "backends": backends,
        "hints": missing_backends(candidates, host),
        "error": error,
    }
    print(json.dumps(report, indent=2) if arguments.json else _text(report))
    return 1 if error else 0


def _examine(candidate: Candidate, timeout: float) -> dict[str, Any]:
    """Returns a backend's entry in the report."""
    entry = {
        "name": candidate.name,
        "package": candidate.package,
        "version": candidate.version,
        "available": candidate.available,
        "reason": candidate.finding.reason,
        "remedy": candidate.finding.remedy,
        "self_test": None,
    }
    if candidate.available:
        passed, detail = _self_test(candidate.name, timeout)
        entry["self_test"] = {"passed": passed, "detail": detail}
        if not passed:
            remedy = f"Check the driver and torch build, or reinstall {candidate.package}."
            entry.update(available=False, reason=f"its self-test failed: {detail}", remedy=remedy)
    return entry


def _self_test(name: str, timeout: float) -> tuple[bool, str]:
    """Returns whether a backend computed correctly in a child process, and the details."""
    # The verdict goes in a file, since vendor libraries print, and their helpers hold pipes open.
    with tempfile.TemporaryDirectory() as folder:
        verdict, log = Path(folder, "verdict"), Path(folder, "log")
        command = [sys.executable, "-P", "-m", "omni_core.cli.self_test", name, str(verdict)]
        with log.open("wb") as output:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            return False, f"it gave no answer in {timeout:g} s"
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):  # A wedged driver can outlast a kill.
                    child.wait(_SECONDS_TO_DIE)
        if status >= 0 and verdict.exists():
            return status == 0, verdict.read_text()
        cause = signal.strsignal(-status) if status < 0 else f"exit code {status}"
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return False, f"it crashed ({cause}) {last_line}".strip()


def _text(report: dict[str, Any]) -> str:
    lines = []
    for entry in report["backends"]:
        state = "usable" if entry["available"] else "not usable"
        lines.append(f"{entry['name']} ({entry['package']} {entry['version']}): {state}")
        lines.append(f"  why:       {entry['reason']}")
        if entry["remedy"]:
            lines.append(f"  remedy:    {entry['remedy']}")
        if entry["available"]:
            lines.append(f"  self-test: passed: {entry['self_test']['detail']}")
    selected = report["selected"] or f"none. {report['error']}"
    return "\n".join([*lines, "", *report["hints"], f"Selected: {selected}"])
