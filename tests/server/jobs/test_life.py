"""Whose a video job is, how long it is kept, and what damage or a full disk does to it."""

import base64
import io
import json
import logging
import resource
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest
from PIL import Image

from omni_core.media.images import encode_image
from omni_core.server.jobs.store import JobStore, Retention
from support import film
from support.jobs import execute, files_with, maker_of, serve
from support.runtime import eventually
from support.server import serving

__all__ = ["serve"]


def test_two_projects_with_files_of_one_name_have_a_store_each(serve, tmp_path):
    same_name = "--served-model-name", "film"
    with serve(*same_name, project="a") as a:
        job = a.held()
    (tmp_path / "gate").touch()
    for model in ("acme/film-b", "acme/film-a"):
        with serve(*same_name, project="b", model=model) as b:
            assert b.by_prompt() == {}
    with serve(*same_name, project="a", model="acme/film-b") as changed:
        assert changed.by_prompt() == {}
    with serve(*same_name, project="a") as a:
        assert maker_of(a.ended(job)) == "acme/film-a"


def test_no_setting_or_spelling_of_a_path_orphans_a_job(serve, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "link").symlink_to("weights")
    (tmp_path / "current.yaml").symlink_to("a/deploy.yaml")
    with serve("--served-model-name", "old", model="../weights") as server:
        job = server.held(model="old")
    (tmp_path / "gate").touch()
    film_stage = {"kind": "film", "model": str(tmp_path / "link"), "max_queued_requests": 7}
    stages = [{"kind": "words", "model": "acme/chat"}, film_stage | {"inputs": []}]
    with serve("--served-model-name", "new", stages=stages, deploy="../current.yaml") as server:
        assert server.ended(job)["status"] == "completed"


def test_another_model_of_the_same_name_never_finishes_a_job(serve, tmp_path):
    flags = "--job-dir", tmp_path / "jobs", "--served-model-name", "film"
    with serve(*flags, project="a") as a:
        job = a.held()
    (tmp_path / "gate").touch()
    with serve(*flags, project="b") as b:
        assert b.ended(job)["error"]["code"] == "model_not_found"


def test_each_model_of_a_deploy_file_works_through_its_own_jobs(serve, tmp_path):
    stages = [{"kind": "film", "model": f"acme/{name}", "inputs": []} for name in ("one", "two")]
    with serve(stages=stages) as server:
        job = server.held(model="acme/one")
        assert maker_of(server.made("a cat", model="acme/two")) == "acme/two"
    (tmp_path / "gate").touch()
    with serve(stages=stages[::-1]) as server:
        assert maker_of(server.ended(job)) == "acme/one"


def test_a_job_keeps_its_notices(serve):
    with serve() as server:
        job = server.made("a cat")["id"]
        answer = server.http.post("/v1/videos/sync", json={"prompt": "a cat"})
        assert answer.headers["x-omni-notices"] == "made_by"
    with serve() as server:
        assert server.get(job)["notices"] == [{"code": "made_by", "message": "acme/film-a"}]
        assert server.content(job).headers["x-omni-notices"] == "made_by"


def test_a_videos_day_starts_at_its_first_whole_download(serve, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "omni_core")
    with serve() as server:
        glanced, fetched, played = (server.made(prompt)["id"] for prompt in "abc")
        assert server.content(glanced, headers={"Range": "bytes=0-99"}).status_code == 206
        assert server.content(glanced, params={"variant": "thumbnail"}).status_code == 200
        server.content(played, headers={"Range": "bytes=0-"})
        server.content(fetched)
        term = server.get(fetched)["expires_at"]
        assert term == pytest.approx(time.time() + 86400, abs=3600)
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 7200)
        server.content(fetched)
        assert server.get(fetched)["expires_at"] == term
    monkeypatch.setattr(time, "time", lambda: now() + 3 * 86400)
    with serve() as server:
        for job in (fetched, played):
            eventually(lambda job=job: f"Deleted {job}, which had expired." in caplog.text)
        assert [path.stem for path in server.folder.glob("*.mp4")] == [glanced]
        assert server.get(glanced)["expires_at"] is None
        assert server.content(glanced).status_code == 200


def test_a_store_at_its_cap_refuses_new_jobs_and_drops_none(serve):
    with serve("--max-job-store-size", 5000) as server:
        first = server.made("a cat")["id"]
        assert len(server.content(first).content) > 5000
        answer = server.http.post("/v1/videos", json={"prompt": "a dog"})
        assert (answer.status_code, answer.json()["error"]["code"]) == (507, "storage_full")
        assert "--max-job-store-size" in answer.text
        assert server.http.delete(f"/v1/videos/{first}").status_code == 200
        assert server.made("a dog")["status"] == "completed"


@pytest.mark.parametrize("state", ["queued", "running", "completed", "failed"])
def test_after_a_delete_no_file_has_the_prompt_or_the_upload(serve, tmp_path, state):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), "u1")
    upload = encode_image(Image.fromarray(noise))
    fields = {"input_reference": f"data:image/png;base64,{base64.b64encode(upload).decode()}"}
    fields["negative_prompt"] = "hush hush"
    with serve() as server:
        if state == "queued":
            server.held()
        action = {"running": "wait", "failed": "raise"}.get(state, "film")
        job = server.create(f"{action} my-secret", **fields)
        shown = "in_progress" if state == "running" else state
        eventually(lambda: server.get(job)["status"] == shown)
        assert files_with(tmp_path, b"my-secret")
        if state in ("queued", "running"):
            assert files_with(tmp_path, upload[100:200])
        server.http.delete(f"/v1/videos/{job}")
        for content in (b"my-secret", b"hush hush", upload[100:200]):
            assert files_with(tmp_path, content) == []


def test_each_damaged_job_fails_alone(serve, tmp_path):
    Image.new("RGB", (32, 32)).save(png := io.BytesIO(), "png")
    picture = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    with serve() as server:
        done = server.made("done")["id"]
        server.held()
        damaged = [server.create("damaged", input_reference=picture) for _ in range(6)]
        unnamed, sound = server.create("unnamed"), server.create("sound")
    folder = server.folder
    (folder / f"{done}.json").write_text("[")
    (folder / f"{damaged[0]}.json").write_bytes(b'{"video": \xff')
    (folder / f"{damaged[1]}.json").write_text('{"video": {}, "options": 3}')
    (folder / f"{damaged[2]}.json").unlink()
    (folder / f"{damaged[3]}.zip").unlink()
    (folder / f"{damaged[4]}.zip").write_bytes(b"PK")
    rubbish = "CAST(x'ff' AS TEXT)"
    execute(
        folder,
        f"""UPDATE jobs SET status = {rubbish}, expires_at = 'soon' WHERE id = '{damaged[5]}';
        UPDATE jobs SET id = {rubbish} WHERE id = '{unnamed}';""",
    )
    (tmp_path / "gate").touch()
    with serve() as server:
        assert server.ended(sound)["status"] == server.made("new")["status"] == "completed"
        assert [server.ended(job)["error"]["code"] for job in damaged] == ["job_damaged"] * 6
        assert server.content(done).status_code == 200
        assert len(server.http.get("/v1/videos").json()["data"]) == 10
        assert server.http.get("/health").status_code == 200


def test_a_runner_that_can_start_no_job_shows_in_health(serve):
    with serve() as server:
        execute(server.folder, "ALTER TABLE jobs RENAME TO elsewhere")
        server.http.portal.call(server.runner.wake.set)
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert not server.http.get("/health").json()["video_jobs"]["healthy"]
        execute(server.folder, "ALTER TABLE elsewhere RENAME TO jobs")
        assert server.made("a cat")["status"] == "completed"
        assert server.http.get("/health").status_code == 200


def test_a_new_job_does_not_wait_for_expired_ones_to_be_deleted(serve, monkeypatch):
    with serve() as server:
        folder = server.folder
    rows = ",".join(f"('video_{number:032x}', 'failed', 1, 0)" for number in range(5000))
    execute(folder, f"INSERT INTO jobs (id, status, expires_at, bytes) VALUES {rows}")
    delete, batches, may_delete = JobStore.delete, [], threading.Event()

    def held_up(store, *ids):
        may_delete.wait()
        delete(store, *ids)
        batches.append(len(ids))

    monkeypatch.setattr(JobStore, "delete", held_up)
    with serve() as server:
        try:
            assert server.made("a cat")["status"] == "completed"
        finally:
            may_delete.set()
        eventually(lambda: sum(batches) == 5000)
    assert len(batches) <= 25


def test_a_failure_on_a_full_disk_outlives_a_kill(serve, tmp_path):
    stage = {"kind": "film", "model": "acme/film-a"}
    (deploy := tmp_path / "film.yaml").write_text(json.dumps({"stages": [{"stage_id": 0} | stage]}))
    folder, gate = tmp_path / "jobs", tmp_path / "gate"
    with serving("--deploy", deploy, "--job-dir", folder, entry_points=film.ENTRY_POINTS) as server:
        job = server.http.post("/v1/videos", json={"prompt": f"wait {gate}"}).json()["id"]
        eventually(lambda: server.http.get(f"/v1/videos/{job}").json()["progress"])
        # From here on, no file of the server can take a single byte.
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_FSIZE, (0, 0))
        gate.touch()
        error = eventually(lambda: server.http.get(f"/v1/videos/{job}").json()["error"])
        assert error["code"] == "storage_full"
        server.process.kill()
        server.process.wait()
    with closing(JobStore(folder, Retention(3600))) as store:
        assert store.get(job)["status"] == "failed"
    with serve("--job-dir", folder) as server:
        eventually(lambda: server.get(job)["expires_at"])
        assert server.get(job)["error"]["code"] == "storage_full"
