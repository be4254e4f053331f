"""The lanes' definitions, and which of them a change needs."""

import subprocess
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAST_FULL_RUN = "ci/last-full-run"
"""This file holds the commit on which `.ci/run --all` last passed."""


@dataclass(frozen=True)
class Lane:
    name: str
    packages: Sequence[str] = ()
    """The packages whose marked tests it runs. `ci/test` runs their other tests."""
    commands: Sequence[str] = ()
    """The scripts that it runs, if it has no tests of its own to give to pytest."""
    paths: Sequence[str] = ()
    """What a slow lane is about, as git pathspecs. It is due when one of them has changed."""
    wheels: Sequence[str] = ()
    """Optional bindings that it installs on the device's machine."""
    bench: str = ""
    """The suite to run on the device. A lane without one needs no device."""
    environment: Sequence[str] = ()
    """Requirements that replace the lock's."""
    extra: str = ""
    """One of omni-core's, which it adds to the locked packages in an environment of its own."""
    plugins: Sequence[str] = ()
    """Folders of test-only packages, which it installs there."""
    variables: Mapping[str, str] = field(default_factory=dict)
    tests: Sequence[str] = ()
    """Paths beside its packages'."""
    quick: Sequence[str] = ()
    """The only paths that `--quick` runs."""

    @property
    def has_device(self) -> bool:
        return bool(self.bench)

    @property
    def mark(self) -> str:
        """The pytest mark of the tests that it runs without a device."""
        return self.name if self.paths else "lane"


LANES = {
    path.stem: Lane(path.stem, **tomllib.loads(path.read_text()))
    for path in sorted((ROOT / "ci/lanes").glob("*.toml"))
}


def due_lanes(root: Path = ROOT) -> list[str]:
    """The lanes that `.ci/run` needs: every quick one, and each slow one that has changed."""
    commit = (root / LAST_FULL_RUN).read_text().strip()
    due = []
    for lane in LANES.values():
        paths = [*lane.paths, *lane.commands, f"ci/lanes/{lane.name}.toml"]
        if not lane.paths or changed_files(commit, paths, root) != []:
            due.append(lane.name)
    return due


def changed_files(commit: str, paths: Sequence[str] = (), root: Path = ROOT) -> list[str] | None:
    """The files that differ from that commit, new ones included, or None if git lacks it."""
    edited = ["diff", "--name-only", "--no-renames", "-z", "--end-of-options", commit]
    untracked = ["ls-files", "--others", "--exclude-standard", "-z"]
    files = []
    for arguments in (edited, untracked):
        command = ["git", *arguments, "--", *paths]
        listed = subprocess.run(command, cwd=root, capture_output=True, text=True)
        if listed.returncode:
            return None
        files += listed.stdout.split("\0")[:-1]
    return files


def device_lanes_for(files: Sequence[str] | None) -> list[str]:
    """The lanes that should run on hardware after these files changed.

    A backend's files need its own lane, and prose needs none. Any other file needs them all, as
    does a change that is not known.
    """
    on_devices = {name for name, lane in LANES.items() if lane.has_device}
    if files is None:
        return sorted(on_devices)
    needed: set[str] = set()
    for file in files:
        if not file.endswith(".md"):
            owners = {name for name, lane in LANES.items() if _owns(lane, file)}
            needed |= owners or on_devices
    return sorted(needed & on_devices)


def _owns(lane: Lane, file: str) -> bool:
    prefixes = [f"packages/{package}/" for package in lane.packages]
    prefixes += [f"ci/lanes/{lane.name}.", f"ci/reports/{lane.name}", *lane.commands, *lane.plugins]
    return file.startswith(tuple(prefixes))
