"""The lanes' definitions, and which of them a change needs."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Lane:
    name: str
    packages: Sequence[str] = ()
    """Their tests run, and a change to any of them needs this lane."""
    commands: Sequence[str] = ()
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


LANES = {
    path.stem: Lane(path.stem, **tomllib.loads(path.read_text()))
    for path in sorted((ROOT / "ci/lanes").glob("*.toml"))
}


def touched_by(files: Sequence[str] | None) -> list[str]:
    """A file that is no lane's own needs them all, as does an unknown change. Prose needs none."""
    needed: set[str] = set()
    for file in ["anything"] if files is None else files:
        owners = {lane.name for lane in LANES.values() if _owns(lane, file)}
        needed |= set() if file.endswith(".md") else owners or set(LANES)
    return sorted(needed)


def _owns(lane: Lane, file: str) -> bool:
    own = [f"packages/{package}/" for package in lane.packages]
    own += [f"ci/lanes/{lane.name}.", f"ci/reports/{lane.name}", *lane.commands, *lane.plugins]
    return file.startswith(tuple(own))
