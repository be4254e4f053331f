"""Checks each package against its last release, which ci/released.toml names."""

import io
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from lanes import ROOT

_RELEASED = "ci/released.toml"


def main() -> None:
    """Exits with the faults that it finds, if there are any."""
    released = tomllib.loads((ROOT / _RELEASED).read_text())
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        for package, commit in released.items():
            old, new = _export(package, commit, Path(folder)), ROOT / "packages" / package
            shipped = [f"packages/{package}", f":!packages/{package}/tests"]
            has_changed = bool(_git("diff", "--name-only", commit, "--", *shipped))
            if has_changed and _version(new) <= _version(old):
                faults.append(f"{package} has changed since {_version(old)}. Raise its version.")
            if package == "omni-core":
                faults += lost_models(old, new)
            print(f"{package} {_version(new)}: compared with {_version(old)} ({commit[:9]})")
    if faults:
        sys.exit("\n".join(faults))


def lost_models(old: Path, new: Path) -> Iterator[str]:
    """Yields a message for each family or recipe that the old core had, and the new lacks."""
    for lost in sorted(_models(old) - _models(new)):
        yield f"omni-core {_version(old)} had the {lost}, which is gone. Put it back."


def _models(core: Path) -> set[str]:
    """Returns the names of the families and recipes in one version's source."""
    source = core / "src/omni_core"
    recipes = {file.stem for file in source.glob("**/*.yaml")}
    families = set(_project(core)["entry-points"].get("omni.families", ()))
    # omni-core 0.3 listed its families in this file, and had no entry points for them.
    for listing in source.glob("recipes/families.toml"):
        families.update(tomllib.loads(listing.read_text())["families"])
    return {f"recipe {name}" for name in recipes} | {f"family {name}" for name in families}


def _export(package: str, commit: str, folder: Path) -> Path:
    with tarfile.open(fileobj=io.BytesIO(_git("archive", commit, f"packages/{package}"))) as files:
        files.extractall(folder / commit, filter="data")
    return folder / commit / "packages" / package


def _project(package: Path) -> Any:
    return tomllib.loads((package / "pyproject.toml").read_text())["project"]


def _version(package: Path) -> Version:
    return Version(_project(package)["version"])


def _git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"This needs the commits in {_RELEASED}. Fetch the whole history.")
    return done.stdout


if __name__ == "__main__":
    main()
