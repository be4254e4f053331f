"""Reads the lane files, and works out which lanes a change needs.

A backend keeps its lanes in its own package, as lane*.toml, with paths relative to that package.
The core's lanes are in ci/lanes/, with paths relative to the repository.
"""

import math
import os
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LAST_PASSES = "ci/last-passes"
"""This folder has a file for each slow lane, with the commit on which all of it last passed."""

_CORE_LANES = ROOT / "ci/lanes"
_KEYS_WITH_PATHS = ("packages", "commands", "paths", "plugins", "tests", "quick", "rehearsal")


@dataclass(frozen=True, kw_only=True)
class Part:
    """A Part is the tests or the benchmarks that a lane can run alone on its device.

    Each field but `name` is a key of a table under `parts` in a lane file.
    """

    name: str
    tests: Sequence[Path] = ()
    """The files and folders whose tests it runs, if they have the lane's name as a mark."""
    without: Sequence[Path] = ()
    """The files among those that are left to another part."""
    workers: int = 0
    """How many test workers suit it, given the cores. By default each device has one."""
    bench: Sequence[str] = ()
    """The suites of `omni bench` that it runs, each in a process of its own."""

    @property
    def kind(self) -> str:
        """The value of `--part` that chooses it along with the other parts like it."""
        return "bench" if self.bench else "tests"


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
    """Optional bindings, and newer libraries, that it installs on the device's machine."""
    provided: Sequence[str] = ()
    """Usual wheels that its bundle leaves out for room, and that the machine must then have."""
    bench: str = ""
    """The benchmark suite to run on the device. A lane without one needs no device."""
    parts: Sequence[Part] = ()
    """What it runs on the device. By default one part has all its tests, and another `bench`."""
    part_minutes: float = math.inf
    """How long one part may take before it is stopped."""
    total_minutes: float = math.inf
    """How long all of them may take together."""
    rehearsal: Sequence[Path] = ()
    """The tests that run its parts' code on the simulated device, for `--stand-in --python`."""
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
    tables = values.pop("parts", {})
    _check_keys(values, Lane, "file", str(file))
    if "name" not in values:
        sys.exit(f"{file} has no `name`. Give it the name of its backend.")
    if not values.keys() & {"packages", "tests", "commands"}:
        sys.exit(f'{file} has nothing to run. Add `packages = ["."]`.')
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        sys.exit(f"In {file}, each part must be a table, such as [parts.kernels].")
    base = ROOT if file.parent == _CORE_LANES else file.parent
    for key in _KEYS_WITH_PATHS:
        values[key] = _absolute(values.get(key, ()), base)
    parts = [_read_part(name, table, file, base) for name, table in tables.items()]
    if not parts and values.get("bench"):
        all_tests = Part(name="tests", tests=[*values["tests"], *values["packages"]])
        parts = [all_tests, Part(name="bench", bench=[values["bench"]])]
    return Lane(file=file, parts=parts, **values)


def _read_part(name: str, table: dict[str, Any], file: Path, base: Path) -> Part:
    place = f"the part {name!r} of {file}"
    _check_keys(table, Part, "name", place)
    if bool(table.get("tests")) == bool(table.get("bench")):
        sys.exit(f"Give {place} either `tests` or `bench`.")
    for key in ("tests", "without"):
        table[key] = _absolute(table.get(key, ()), base)
    return Part(name=name, **table)


def _check_keys(values: Mapping[str, Any], record: type[Any], not_a_key: str, place: str) -> None:
    keys = [declared.name for declared in fields(record) if declared.name != not_a_key]
    for key, value in values.items():
        if key not in keys:
            sys.exit(f"In {place} is the unknown key {key!r}. The keys are {', '.join(keys)}.")
        takes_a_list = getattr(record, key, None) == ()  # Such a field's default is ().
        if takes_a_list and not isinstance(value, list):
            sys.exit(f"In {place}, {key!r} must be a list.")


def _absolute(paths: Sequence[str], base: Path) -> list[Path]:
    return [Path(os.path.normpath(base / path)) for path in paths]


def chosen_parts(lane: Lane, names: Sequence[str]) -> list[Part]:
    """Returns the parts of these names or kinds, in the lane's order, or with no names all."""
    known = dict.fromkeys(name for part in lane.parts for name in (part.name, part.kind))
    for name in names:
        if name not in known:
            sys.exit(f"The lane {lane.name} has no part {name!r}. Give one of {', '.join(known)}.")
    return [part for part in lane.parts if not names or {part.name, part.kind} & set(names)]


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
    due = []
    for lane in LANES.values():
        record = root / LAST_PASSES / lane.name
        watched = [str(path.relative_to(ROOT)) for path in (*lane.paths, *lane.commands, lane.file)]
        is_recorded = lane.paths and record.exists()
        if not is_recorded or changed_files(record.read_text().strip(), watched, root) != []:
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
