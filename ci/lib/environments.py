"""The Python environments that lanes run in."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lanes import ROOT, Lane

# What a device's machine needs beside its own torch, transformers and pytest.
_WHEELS = """accelerate annotated-types certifi charset-normalizer diffusers execnet hypothesis idna
importlib-metadata pillow pip psutil pydantic pydantic-core pytest-xdist requests setuptools
sortedcontainers soxr typing-extensions typing-inspection urllib3 zipp"""
_MAX_BUNDLE_BYTES = 60 * 2**20  # With the checkout, under the 64 MiB that an offline host takes.
_PINS = ROOT / "ci/pins.txt"


def locked(lane: Lane, folder: Path) -> list[str]:
    if lane.extra:
        return _with_extra(lane, folder)
    if not lane.environment:
        return ["ci/uv", "run", "python"]
    ours = [f"--editable=packages/{name}" for name in ("omni-core", *lane.packages)]
    tools = ["hypothesis", "pytest", "pytest-xdist", "setuptools"]
    libraries = [
        pin for pin in _PINS.read_text().split() if pin.startswith(("diffusers", "transf"))
    ]
    install = ["ci/uv", "pip", "install", "--no-config", "--quiet", "--python", str(folder)]
    _call("ci/uv", "venv", "--quiet", "--python", sys.executable, folder)
    _call(*install, *ours, *tools, *libraries, *lane.environment)
    return [str(folder / "bin/python")]


def _with_extra(lane: Lane, folder: Path) -> list[str]:
    sync = ["ci/uv", "sync", "--quiet", "--all-packages", "--extra", lane.extra]
    _call("env", f"UV_PROJECT_ENVIRONMENT={folder}", *sync)
    for plugin in lane.plugins:
        _call("ci/uv", "pip", "install", "--quiet", "--no-deps", "--python", folder, "-e", plugin)
    return [str(folder / "bin/python")]


def over(python: str, lane: Lane, site: Path) -> list[str]:
    """Puts this checkout and the bundle on the path of a Python that has the vendor's torch."""
    version = _call(python, "-c", "import sys; print(*sys.version_info[:2], sep='.')").strip()
    wheels = sorted(bundle(lane, version).glob("*.whl"))
    (pip,) = (f"{wheel}/pip" for wheel in wheels if wheel.name.startswith("pip-"))
    install = [python, pip, "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    _call(*install, "--target", site, *wheels)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(site), os.environ.get("PYTHONPATH")])  # CANN is on the inherited one.
    )
    with tempfile.TemporaryDirectory() as copies:  # Building would litter the checkout.
        ours = [
            shutil.copytree(ROOT / "packages" / name, Path(copies, name))
            for name in ("omni-core", *lane.packages)
        ]
        _call(*install, "--no-build-isolation", "--upgrade", "--target", site, *ours)
    return [python]


def bundle(lane: Lane, version: str) -> Path:
    """The folder of wheels for this kind of processor. It downloads them unless they are there."""
    folder = ROOT / ".bundle" / f"{lane.name}-{version}"
    if not folder.is_dir():
        platforms = [f"--platform=manylinux_2_{n}_{os.uname().machine}" for n in range(12, 29)]
        options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={version}"]
        with tempfile.TemporaryDirectory() as partial:
            download = ["ci/pip", "download", *options, *platforms]
            _call(*download, "-c", _PINS, "-d", partial, *_WHEELS.split(), *lane.wheels)
            if sum(path.stat().st_size for path in Path(partial).iterdir()) > _MAX_BUNDLE_BYTES:
                sys.exit(f"The bundle is over {_MAX_BUNDLE_BYTES >> 20} MiB. Take a wheel out.")
            shutil.copytree(partial, folder)
    return folder


def _call(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
