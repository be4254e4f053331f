"""Prepares the Python environments that lanes run in. Each is returned as a command for Python."""

import io
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lanes import ROOT, Lane

# What a device's machine needs beside its own torch, transformers and pytest.
_WHEELS = """accelerate annotated-types cachetools certifi charset-normalizer diffusers execnet
gguf hypothesis idna importlib-metadata pillow pip platformdirs psutil pydantic pydantic-core
pytest-xdist requests setuptools sortedcontainers soxr typing-extensions typing-inspection urllib3
zipp"""
_MAX_BYTES = 64 * 2**20  # What an offline host takes, for the bundle and the checkout together.
_GLIBC_MINOR_VERSIONS = range(12, 29)
_CORE = ROOT / "packages/omni-core"
_PINS = ROOT / "ci/pins.txt"


def without_device(lane: Lane, folder: Path) -> list[str]:
    """Returns the Python that runs a lane on this machine. What it installs goes in `folder`."""
    if lane.extra:
        return _locked_with_extra(lane, folder)
    if lane.environment:
        return _with_other_versions(lane, folder)
    python = ["ci/uv", "run", "python"]
    if lane.is_outside:
        executable = _call(*python, "-c", "import sys; print(sys.executable)").strip()
        # With no dependencies, since a package index could offer a stranger's omni-core.
        install = ["ci/uv", "pip", "install", "--no-config", "--quiet", "--no-deps"]
        with _copies_of(lane.packages) as packages:
            _call(
                *install, "--python", executable, "--target", folder, *packages, *lane.requirements
            )
        prepend_to_python_path(folder)
    return python


def over_vendor_python(python: str, lane: Lane, site: Path) -> list[str]:
    """Puts this checkout and the bundle on the path of a Python that has the vendor's torch."""
    version = _call(python, "-c", "import sys; print(*sys.version_info[:2], sep='.')").strip()
    wheels = _unpack(bundle(lane, version), site / "wheels")
    (pip,) = (f"{wheel}/pip" for wheel in wheels if wheel.name.startswith("pip-"))
    install = [python, pip, "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    _call(*install, "--target", site, *wheels)
    prepend_to_python_path(site)
    with _copies_of([_CORE, *lane.packages]) as packages:
        _call(*install, "--no-build-isolation", "--upgrade", "--target", site, *packages)
    return [python]


def bundle(lane: Lane, python_version: str) -> Path:
    """Returns the folder of packed wheels for this kind of processor. They are downloaded once."""
    folder = ROOT / ".bundle" / f"{lane.name}-{python_version}"
    usual = [name for name in _WHEELS.split() if name not in lane.provided]
    requirements = [*usual, *lane.requirements, *lane.wheels]
    contents = folder / "wheels.txt"
    if contents.exists() and contents.read_text().splitlines() == requirements:
        return folder
    machine = os.uname().machine
    download = ["ci/pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    download.append(f"--python-version={python_version}")
    download += [f"--platform=manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINOR_VERSIONS]
    with tempfile.TemporaryDirectory() as downloads:
        _call(*download, "-c", _PINS, "-d", downloads, *requirements)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for wheel in Path(downloads).iterdir():
            _pack(wheel, folder / f"{wheel.name}.xz")
    contents.write_text("\n".join(requirements) + "\n")
    return folder


def check_size(bundle_folder: Path) -> None:
    """Exits unless an offline host can take the bundle together with the checkout."""
    listed = _call(
        "git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    )
    files = [*bundle_folder.iterdir(), *(ROOT / name for name in listed.split("\0"))]
    size = sum(file.stat().st_size for file in files if file.is_file())
    if size > _MAX_BYTES:
        sys.exit(
            f"The bundle and the checkout take {size / 2**20:.1f} MiB, over {_MAX_BYTES >> 20}. "
            "Take a wheel out, or list it under `provided`."
        )


def prepend_to_python_path(folder: Path) -> None:
    """Lets child processes import from a folder. It keeps the inherited path, where CANN is."""
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = f"{folder}{os.pathsep}{inherited}" if inherited else str(folder)


def _pack(wheel: Path, packed: Path) -> None:
    """Compresses a wheel as a whole, which is far smaller than a zip's file-by-file compression."""
    stored = io.BytesIO()
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(stored, "w") as target:
        for member in source.infolist():
            target.writestr(member, source.read(member), zipfile.ZIP_STORED)
    packed.write_bytes(lzma.compress(stored.getvalue()))


def _unpack(bundle_folder: Path, folder: Path) -> list[Path]:
    """Writes a bundle's wheels to a folder, and returns them."""
    folder.mkdir(parents=True)
    for packed in bundle_folder.glob("*.whl.xz"):
        (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    return sorted(folder.iterdir())


def _locked_with_extra(lane: Lane, folder: Path) -> list[str]:
    sync = ["ci/uv", "sync", "--quiet", "--all-packages", "--extra", lane.extra]
    _call("env", f"UV_PROJECT_ENVIRONMENT={folder}", *sync)
    for plugin in lane.plugins:
        _call("ci/uv", "pip", "install", "--quiet", "--no-deps", "--python", folder, "-e", plugin)
    return [str(folder / "bin/python")]


def _with_other_versions(lane: Lane, folder: Path) -> list[str]:
    packages = [f"--editable={package}" for package in (_CORE, *lane.packages)]
    tools = ["hypothesis", "pytest", "pytest-xdist", "setuptools"]
    pins = _PINS.read_text().split()
    libraries = [pin for pin in pins if pin.startswith(("diffusers", "transformers"))]
    install = ["ci/uv", "pip", "install", "--no-config", "--quiet", "--python", str(folder)]
    _call("ci/uv", "venv", "--quiet", "--python", sys.executable, folder)
    _call(*install, *packages, *tools, *libraries, *lane.environment, *lane.requirements)
    return [str(folder / "bin/python")]


@contextmanager
def _copies_of(packages: Sequence[Path]) -> Iterator[list[Path]]:
    """Yields copies to build from, since building would litter the packages' own folders."""

    # An outside package's folder may hold its own environment, or a checkout of omni.
    def skipped(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name in (".git", ".venv") or Path(folder, name) == ROOT]

    with tempfile.TemporaryDirectory() as copies:
        yield [
            shutil.copytree(package, Path(copies, package.name), ignore=skipped)
            for package in packages
        ]


def _call(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
