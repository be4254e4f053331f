"""Finds the installed backends and probes each. Nothing here imports an implementation."""

import tomllib
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata, resources
from typing import Any

from omni_core.plugin.errors import OmniError, summarize
from omni_core.plugin.families import package_of
from omni_core.plugin.host import Host
from omni_core.plugin.record import Backend, Finding, check_contract

BACKEND_GROUP = "omni.backends"

REFERENCE_NAME = "reference"
"""The backend in plain torch that omni-core itself registers. It runs anywhere."""


@dataclass(frozen=True)
class Candidate:
    """A Candidate is an installed backend, as probed. A broken plugin's record is None."""

    name: str
    package: str
    version: str
    record: Backend | None
    finding: Finding

    @property
    def available(self) -> bool:
        """Whether it loads, its hardware is here, and the software that it needs is too."""
        return self.record is not None and self.finding.present and self.finding.ready

    @property
    def problem(self) -> str:
        """A sentence for the user on why it is not available, with the remedy."""
        why = f"{self.finding.reason}. {self.finding.remedy}".strip()
        return f"Backend {self.name!r} ({self.package} {self.version}) is not usable: {why}"


@cache
def known_backends() -> dict[str, Any]:
    """Returns what known.toml says about each backend that we know of, installed or not."""
    return tomllib.loads(resources.files(__package__).joinpath("known.toml").read_text())


def detected_hardware(host: Host) -> dict[str, str]:
    """Returns the hardware that each known backend would drive here, installed or not."""
    has_wsl_gpu = bool(host.glob("/dev/dxg"))
    hardware = {}
    for name, known in known_backends().items():
        wsl_files = known.get("wsl_files", []) if has_wsl_gpu else []
        if any(host.glob(pattern) for pattern in (*known["device_files"], *wsl_files)):
            hardware[name] = known["hardware"]
    return hardware


def discover(host: Host) -> list[Candidate]:
    """Returns every installed backend with its probe's answer, by name, with the reference last."""
    examined = [_examine(entry, host) for entry in metadata.entry_points(group=BACKEND_GROUP)]
    name_counts = Counter(candidate.name for candidate in examined)
    clash = Finding(
        present=False,
        reason="another package registers the same name",
        remedy="Uninstall one of them.",
    )
    candidates = []
    for candidate in examined:
        if name_counts[candidate.name] > 1 and candidate.package != "omni-core":
            candidate = replace(candidate, record=None, finding=clash)
        candidates.append(candidate)
    return sorted(candidates, key=lambda entry: (entry.package == "omni-core", entry.name))


def _examine(entry: metadata.EntryPoint, host: Host) -> Candidate:
    package = package_of(entry)
    version = entry.dist.version if entry.dist else ""
    try:
        record = entry.load()
        if hasattr(record, "contract"):
            check_contract(record.contract)
        if not isinstance(record, Backend):
            raise OmniError(f"{entry.value} is not an omni_core.plugin.Backend")
        if record.name != entry.name:
            raise OmniError(f"its record is named {record.name!r}, unlike its entry point")
        if not isinstance(record.priority, int):
            raise OmniError(f"its priority is {record.priority!r}, not an integer")
        finding = record.probe(host)
        if not isinstance(finding, Finding):
            raise OmniError(f"its probe returned {finding!r}, not a Finding")
    except (Exception, SystemExit) as error:  # Some vendor libraries exit when they are unhappy.
        remedy = f"Reinstall, upgrade or uninstall {package}."
        broken = Finding(present=False, reason=summarize(error), remedy=remedy)
        return Candidate(entry.name, package, version, None, broken)
    return Candidate(entry.name, package, version, record, finding)
