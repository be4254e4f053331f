"""Deployments of the scripted stages."""

import json
import time

import psutil
import pytest

from omni_core import Omni
from support.scripted import ENTRY_POINTS

WORKER = {"distributed_executor_backend": "mp"}


@pytest.fixture
def deploy_file(tmp_path, monkeypatch):
    """Installs the scripted package. Gives a function from stages to a file."""
    info = tmp_path / "site/scripted-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: scripted\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(info.parent)

    def write(*stages, **top):
        stages = [{"stage_id": i, "kind": "words", **own} for i, own in enumerate(stages)]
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


def extras(**values):
    return {"engine_extras": values}


def say(omni, prompt, **options):
    return omni.generate(prompt, **options)[0].text.split()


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
