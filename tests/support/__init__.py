"""Helpers that the tests share."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

from omni_core.kernels import platforms
from omni_core.plugin import Host
from omni_core.plugin import families as family_registry  # `families` is also a module here.

OMNI = [sys.executable, "-P", "-m", "omni_core"]


def error(actual, expected):
    """Relative L2."""
    assert actual.shape == expected.shape
    expected = expected.double()
    return float((actual.double() - expected).norm() / expected.norm().clamp(min=1e-30))


def omni(*arguments, cwd=None, **environment):
    return run([*OMNI, *map(str, arguments)], cwd, environment)


def python(source, **environment):
    done = run([sys.executable, "-P", "-c", source], None, environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run(command, cwd, environment):
    environment = os.environ | environment
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )


def forget_platforms():
    importlib.invalidate_caches()
    for value in (*vars(platforms).values(), *vars(family_registry).values()):
        if hasattr(value, "cache_clear"):
            value.cache_clear()


def torch_build(runtime):
    """The file in which torch says what it was built for."""
    lines = [
        f"{name}: Optional[str] = {'13.0' if name == runtime else None!r}\n"
        for name in ("cuda", "hip", "xpu")
    ]
    return {"/site-packages/torch/version.py": "".join(lines)}


def made_up_host(root, files=(), environment=None, **distributions):
    """`files` maps absolute paths to their text. Unless they say otherwise, torch is the build
    that its version's suffix names, or with no suffix the default package index's, for CUDA."""
    build = distributions.get("torch", "").partition("+")[2] or "cu130"
    runtime = {"cu": "cuda", "ro": "hip", "xp": "xpu"}.get(build[:2])
    for path, text in (torch_build(runtime) | dict(files)).items():
        file = Path(root, path.lstrip("/"))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    versions = {name.replace("_", "-"): version for name, version in distributions.items()}
    return Host(root=Path(root), environment=environment or {}, distributions=versions)


def plugin_source(name, body="", **changes):
    """A backend on the CPU device. `body` may define `kernels()` and `confirm()`."""
    fields = {
        "name": repr(name),
        "contract": '"1.0"',
        "device_type": '"cpu"',
        "priority": "5",
        "probe": 'lambda host: Finding(present=True, reason="a test says so")',
        "factory": "factory",
    } | changes
    return f"""
from omni_core.plugin import Backend, Finding

def kernels(): return ()
def confirm(): pass
{body}
def factory():
    from omni_core.api import Platform

    class Own(Platform):
        device_type = "cpu"
        def kernels(self): return kernels()
        def confirm(self): confirm()

    return Own()

BACKEND = Backend({", ".join(f"{key}={value}" for key, value in fields.items())})
"""
