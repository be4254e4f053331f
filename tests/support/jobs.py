"""Servers of the stand-in video model in the test's own process, where a restart costs little."""

import json
import sqlite3
from contextlib import chdir, closing, contextmanager
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from omni_core import Omni
from omni_core.cli.parser import build_parser
from omni_core.config.server import server_settings
from omni_core.server.app import build_app
from omni_core.server.errors import shutting_down
from omni_core.server.service import Service
from support import film, scripted
from support.runtime import eventually

FIXTURES = Path(__file__).parents[1] / "server/jobs/fixtures"


class Videos:
    def __init__(self, http):
        self.http, self.runner = http, http.app.state.jobs
        self.folder = self.runner.stores.main.files.folder

    def create(self, prompt, **fields):
        answer = self.http.post("/v1/videos", json={"prompt": prompt, "num_frames": 2, **fields})
        assert answer.status_code == 200, answer.text
        return answer.json()["id"]

    def get(self, id):
        return self.http.get(f"/v1/videos/{id}").json()

    def ended(self, id):
        eventually(lambda: self.get(id)["status"] in ("completed", "failed"))
        return self.get(id)

    def made(self, prompt, **fields):
        return self.ended(self.create(prompt, **fields))

    def held(self, **fields):
        """A job that runs until the file `gate` exists in the test's folder."""
        id = self.create("wait gate", **fields)
        eventually(lambda: self.get(id)["progress"])
        return id

    def by_prompt(self):
        listed = self.http.get("/v1/videos", params={"order": "asc"}).json()["data"]
        return {video["prompt"]: video for video in listed}

    def content(self, id, **options):
        return self.http.get(f"/v1/videos/{id}/content", **options)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Gives a function that serves `deploy.yaml` from a project's folder, as its user would."""
    info = tmp_path / "site/scripted-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: scripted\nVersion: 1.0\n")
    entry_points = scripted.ENTRY_POINTS.replace("[omni.stages]\n", film.ENTRY_POINTS)
    (info / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)

    @contextmanager
    def serve(*flags, project="a", model=None, stages=None, deploy="deploy.yaml"):
        stages = stages or [{"kind": "film", "model": model or f"acme/film-{project}"}]
        numbered = [{"stage_id": number, **stage} for number, stage in enumerate(stages)]
        (folder := tmp_path / project).mkdir(exist_ok=True)
        (folder / "deploy.yaml").write_text(json.dumps({"stages": numbered}))
        typed = build_parser().parse_args(["serve", *map(str, flags)])
        with chdir(folder):
            omni = Omni(deploy=deploy)
            service = Service(omni, server_settings(vars(typed), {}), None, deploy)
            app = build_app(service)
        with omni, TestClient(app, "http://127.0.0.1") as http:
            try:
                yield Videos(http)
            finally:  # As the server does when its time to drain is over.
                http.portal.call(service.draining.set)
                service.pipeline.stop_requests(shutting_down())

    return serve


def maker_of(video):
    """The model that really made it."""
    (notice,) = video["notices"]
    return notice["message"]


def execute(folder, script):
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as database:
        database.executescript(script)


def files_with(folder, content):
    return [path for path in folder.rglob("*") if path.is_file() and content in path.read_bytes()]
