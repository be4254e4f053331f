"""Reads the lane files, and works out which lanes a change needs.

A backend keeps its lanes in its own package, as lane*.toml, with paths relative to that package.
The core's lanes are in ci/lanes/, with paths relative to the repository.
"""

import os
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAST_FULL_RUN = "ci/last-full-run"
"""This file holds the commit on which `.ci/run --all` last passed."""

_CORE_LANES = ROOT / "ci/lanes"
_KEYS_WITH_PATHS = ("packages", "commands", "paths", "plugins", "tests", "quick")


@dataclass(frozen=True, kw_only=True)
class Lane:
    """A Lane is a set of checks that `ci/test` leaves out, as they are slow or need a device.

    Each field but `file` is a key of a lane file. Here every path is absolute.
    """

    file: Path
    name: str
    """A lane that runs on a device has its backend's name."""
    packages: Sequence[Path] = ()
    """The folders of the packages whose marked tests it runs. `ci/test` runs their other tests."""
    commands: Sequence[Path] = ()
    """The scripts that it runs, if it has no tests of its own to give to pytest."""
    paths: Sequence[Path] = ()
    """The files that it checks, as git pathspecs. They make it a slow lane, which `.ci/run` skips
    unless one of them has changed."""
    requirements: Sequence[str] = ()
    """What an outside package needs beyond omni's environment, including indirect dependencies."""
    wheels: Sequence[str] = ()
    """Optional bindings that it installs on the device's machine."""
    bench: str = ""
    """The benchmark suite to run on the device. A lane without one needs no device."""
    environment: Sequence[str] = ()
    """Requirements that replace the locked ones."""
    extra: str = ""
    """An extra of omni-core, which it adds to the locked packages in an environment of its own."""
    plugins: Sequence[Path] = ()
    """The folders of test-only packages, which it installs in that environment."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The environment variables that its tests run with."""
    tests: Sequence[Path] = ()
    """The tests that it runs beside those of its packages."""
    quick: Sequence[Path] = ()
    """The only tests that `--quick` runs."""

    @property
    def has_device(self) -> bool:
        """Whether the lane needs hardware, unless it is run with a stand-in."""
        return bool(self.bench)

    @property
    def mark(self) -> str:
        """The pytest mark of the tests that it runs without a device. A slow lane has its own."""
        return self.name if self.paths else "lane"

    @property
    def is_outside(self) -> bool:
        """Whether it belongs to a package that is not in omni's workspace."""
        return self.file.parent != _CORE_LANES and self.file.parents[1] != ROOT / "packages"

    @property
    def reports(self) -> Path:
        """The folder in which its reports are recorded."""
        return self.file.parent / "reports" if self.is_outside else ROOT / "ci/reports"


def read_lane(file: Path) -> Lane:
    """Returns the lane that a file describes. It exits with the reason if the file is wrong."""
    try:
        values = tomllib.loads(file.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read the lane {file}: {error}")
    keys = [declared.name for declared in fields(Lane) if declared.name != "file"]
    for key, value in values.items():
        if key not in keys:
            sys.exit(f"{file} has the unknown key {key!r}. The keys are {', '.join(keys)}.")
        takes_a_list = getattr(Lane, key, None) == ()  # Such a field's default is ().
        if takes_a_list and not isinstance(value, list):
            sys.exit(f"In {file}, {key!r} must be a list.")
    if "name" not in values:
        sys.exit(f"{file} has no `name`. Give it the name of its backend.")
    if not values.keys() & {"packages", "tests", "commands"}:
        sys.exit(f'{file} has nothing to run. Add `packages = ["."]`.')
    base = ROOT if file.parent == _CORE_LANES else file.parent
    for key in _KEYS_WITH_PATHS:
        values[key] = [Path(os.path.normpath(base / path)) for path in values.get(key, ())]
    return Lane(file=file, **values)


def _workspace_lanes() -> dict[str, Lane]:
    files = [*_CORE_LANES.glob("*.toml"), *ROOT.glob("packages/*/lane*.toml")]
    lanes: dict[str, Lane] = {}
    for lane in map(read_lane, files):
        if lane.name in lanes:
            sys.exit(f"{lane.file} and {lanes[lane.name].file} have the same name. Change one.")
        lanes[lane.name] = lane
    return dict(sorted(lanes.items()))


LANES = _workspace_lanes()


def find_lane(name_or_path: str) -> Lane:
    """Returns one of our lanes by its name, or anyone's by its file or its package's folder."""
    if name_or_path in LANES:
        return LANES[name_or_path]
    path = Path(name_or_path).resolve()
    if not path.exists():
        sys.exit(
            f"There is no lane {name_or_path!r}. Give the folder of a backend that has a "
            f"lane.toml, or one of {', '.join(LANES)}."
        )
    return read_lane(path / "lane.toml" if path.is_dir() else path)


def due_lanes(root: Path = ROOT) -> list[str]:
    """Returns the lanes that `.ci/run` needs: every quick one, and each slow one that changed."""
    commit = (root / LAST_FULL_RUN).read_text().strip()
    due = []
    for lane in LANES.values():
        watched = [str(path.relative_to(ROOT)) for path in (*lane.paths, *lane.commands, lane.file)]
        if not lane.paths or changed_files(commit, watched, root) != []:
            due.append(lane.name)
    return due


def changed_files(commit: str, paths: Sequence[str] = (), root: Path = ROOT) -> list[str] | None:
    """Returns the files that differ from a commit, new ones included, or None if git lacks it."""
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
    """Returns the lanes that should run on hardware after these files changed.

    A backend's files need its own lane, and prose needs none. Any other file needs them all, as
    does a change that is not known.
    """
    device_lanes = {name for name, lane in LANES.items() if lane.has_device}
    if files is None:
        return sorted(device_lanes)
    needed: set[str] = set()
    for file in files:
        if not file.endswith(".md"):
            owners = {name for name, lane in LANES.items() if _owns(lane, ROOT / file)}
            needed |= owners or device_lanes
    return sorted(needed & device_lanes)


def _owns(lane: Lane, file: Path) -> bool:
    if file.parent == lane.reports:
        return file.name.startswith(lane.name)
    places = (lane.file, *lane.packages, *lane.commands, *lane.plugins)
    return any(file.is_relative_to(place) for place in places)
