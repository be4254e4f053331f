"""Checks each package against the releases that ci/released.toml names."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import griffe
from packaging.requirements import Requirement
from packaging.version import Version

from lanes import ROOT

_RELEASED = "ci/released.toml"
_PUBLIC = {"omni_core.api", "omni_core.plugin", "omni_core.testing"}  # And each package's top.


def main() -> None:
    released = tomllib.loads((ROOT / _RELEASED).read_text())
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        for package, commit in released.items():
            old, new = _export(package, commit, Path(folder)), ROOT / "packages" / package
            faults += [f"{package}: {fault}" for fault in api_breaks(old, new)]
            shipped = [f"packages/{package}", f":!packages/{package}/tests"]
            if _git("diff", "--name-only", commit, "--", *shipped) and _version(new) <= _version(
                old
            ):
                faults.append(f"{package} has changed since {_version(old)}. Raise its version.")
            print(f"{package} {_version(new)}: compared with {_version(old)} ({commit[:9]})")
        cores = [ROOT / "packages/omni-core"]
        cores += [_export("omni-core", commit, Path(folder)) for commit in _core_releases()]
        faults += sorted({fault for old in cores[1:] for fault in lost_models(old, cores[0])})
        packages = sorted(project.parent for project in ROOT.glob("packages/*/pyproject.toml"))
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            for found in threads.map(lambda own: list(_on_the_oldest_core(own, cores)), packages):
                faults += found
    if faults:
        sys.exit("\n".join(faults))


def api_breaks(old: Path, new: Path) -> Iterator[str]:
    for breakage in griffe.find_breaking_changes(_public_api(old), _public_api(new)):
        # A record is data: its contract and defaults change.
        if breakage.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE:
            yield breakage.explain()


def lost_models(old: Path, new: Path) -> Iterator[str]:
    for lost in sorted(_models(old) - _models(new)):
        yield f"omni-core {_version(old)} had the {lost}, which is gone. Put it back."


def _models(core: Path) -> set[str]:
    """A family is there only while it has a recipe to run."""
    folder = core / "src/omni_core/recipes"
    recipes, listed = {file.stem for file in folder.glob("*.yaml")}, folder / "families.toml"
    families = tomllib.loads(listed.read_text())["families"] if listed.exists() else {}
    runnable = (name for name, own in families.items() if recipes & own["recipes"].keys())
    return {f"recipe {name}" for name in recipes} | {f"family {name}" for name in runnable}


def _public_api(package: Path) -> Any:
    name = package.name.replace("-", "_")
    top = griffe.load(name, search_paths=[package / "src"], try_relative_path=False)

    def hide(module: Any) -> None:
        for inner in module.modules.values():
            if not inner.is_alias:
                inner.public = inner.path in _PUBLIC
                hide(inner)

    hide(top)
    return top


def _on_the_oldest_core(package: Path, cores: list[Path]) -> Iterator[str]:
    project = _project(package)
    for backend in project.get("entry-points", {}).get("omni.backends", ()):
        (wanted,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "omni-core")
        admitted = [core for core in cores if _version(core) in wanted.specifier]
        if cores[0] not in admitted:
            yield f"{package.name} needs {wanted}, which is not this checkout's."
            continue
        oldest = min(admitted, key=_version)
        if oldest == cores[0]:
            print(f"{package.name}: its oldest core is this one, which its lane tests")
            continue
        command = ["conform", backend, *["--stand-in"] * (package / "tests/stand_in.py").exists()]
        if not (oldest / "src/omni_core/testing").exists():
            command = ["doctor", "--platform", backend]
        done = subprocess.run(
            [sys.executable, "-P", "-m", "omni_core", *command],
            env=os.environ | {"PYTHONPATH": str(oldest / "src"), "OMP_WAIT_POLICY": "passive"},
            capture_output=True,
            text=True,
        )
        print(f"{package.name}: `omni {' '.join(command)}` on omni-core {_version(oldest)}")
        if done.returncode:
            yield f"{package.name} fails on its oldest core:\n{done.stdout}{done.stderr}"


def _core_releases() -> set[str]:
    """Every one that the file has ever named."""
    changes = _git("log", "--format=%H", "--", _RELEASED).split()
    texts = [_git("show", f"{change.decode()}:{_RELEASED}").decode() for change in changes]
    return {tomllib.loads(text)["omni-core"] for text in [*texts, (ROOT / _RELEASED).read_text()]}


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
