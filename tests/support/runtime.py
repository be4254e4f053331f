"""Deployments of the scripted stages."""

import json
import time
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from omni_core import Omni
from support.scripted import ENTRY_POINTS

WORKER = {"distributed_executor_backend": "mp"}
RAY = {"distributed_executor_backend": "ray"}
BOTH = ["local", pytest.param("ray", marks=pytest.mark.ray)]


@pytest.fixture
def on_ray(request):
    """If so, `deploy_file` makes actors of the workers, or of every stage if none is one."""
    if is_on := getattr(request, "param", None) == "ray":
        request.getfixturevalue("cluster")
    return is_on


on_both = pytest.mark.parametrize("on_ray", BOTH, indirect=True)


@pytest.fixture
def deploy_file(tmp_path, monkeypatch, on_ray):
    """Installs the scripted package. Gives a function from stages to a file."""
    info = tmp_path / "site/scripted-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: scripted\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(info.parent)

    def write(*stages, **top):
        stages = [{"stage_id": i, "kind": "words", **stage} for i, stage in enumerate(stages)]
        if on_ray and any(WORKER.items() <= stage.items() for stage in stages):
            stages = [stage | RAY if WORKER.items() <= stage.items() else stage for stage in stages]
        elif on_ray:
            top = RAY | top
        (path := tmp_path / "deploy.yaml").write_text(json.dumps({"stages": stages, **top}))
        return path

    return write


@pytest.fixture
def start(deploy_file):
    started = []

    def start(*stages, **top):
        started.append(Omni(deploy=deploy_file(*stages, **top)))
        return started[-1]

    yield start
    for omni in started:
        omni.close()


BAD_LINEAR = """
def kernels():
    import torch
    from omni_core.api import Kernel, Limits
    limits = Limits(dtypes={torch.float32})
    return [Kernel(name="toy.linear", operator="linear",
                   load=lambda: lambda call: 1 / 0, limits=limits)]
"""
"""The body of a backend whose only kernel raises."""


def extras(**values):
    return {"engine_extras": values}


def say(omni, prompt, **options):
    return omni.generate(prompt, **options)[0].text.split()


def said(stage, suffix=""):
    """The words that this scripted stage has said, wherever it runs."""
    journal = Path(metadata.distribution("scripted").locate_file(f"stage-{stage}{suffix}"))
    return journal.read_text().split() if journal.exists() else []


def replicas(omni, stage=0):
    return omni.status()["stages"][stage]["replicas"]


def eventually(condition):
    """The limit only ends a test that has failed."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
