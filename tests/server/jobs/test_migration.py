"""Stores that earlier releases made open whole. fixtures/README.md says what each holds."""

import io
import os
import shutil

import av
import pytest

from support.jobs import FIXTURES, execute, files_with, maker_of, serve
from support.runtime import eventually

__all__ = ["serve"]

(ONE_MODEL,) = FIXTURES.glob("format-1/film-a-*")
(TWO_PROJECTS,) = FIXTURES.glob("format-1/deploy-*")


@pytest.fixture
def root(tmp_path):
    """The default folders, as 98a3210 left them. No job has to wait at the gate."""
    (tmp_path / "gate").touch()
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "state/omni/jobs")


def project(name):
    """With two stages, 98a3210 named the server, and so its folder, after the deploy file."""
    stages = [{"kind": "words"}, {"kind": "film", "model": f"acme/film-{name}"}]
    return {"project": name, "stages": stages}


def video_in(fixture):
    (path,) = fixture.glob("*.mp4")
    return path.read_bytes()


def assert_is_whole(server, fixture):
    jobs = server.by_prompt()
    assert list(jobs) == ["a finished cat", "raise", "wait gate", "a queued dog"]
    done, failed, running, queued = (server.ended(job["id"]) for job in jobs.values())
    assert (done["status"], done["seed"], done["size"]) == ("completed", 1, "32x32")
    assert server.content(done["id"]).content == video_in(fixture)
    assert (failed["status"], failed["error"]["code"]) == ("failed", "server_error")
    assert maker_of(running) == maker_of(queued) == "acme/film-a"
    assert (queued["seed"], queued["size"]) == (4, "32x32")
    with av.open(io.BytesIO(server.content(running["id"]).content)) as container:
        red, green, _ = next(container.decode(video=0)).to_image().getpixel((0, 0))
    assert red > 240 > 15 > green


@pytest.mark.parametrize("fixture", [ONE_MODEL, FIXTURES / "format-2"], ids=["1", "2"])
def test_each_format_opens_whole_as_a_job_dir(serve, root, tmp_path, fixture):
    with serve("--job-dir", shutil.copytree(fixture, tmp_path / "jobs")) as server:
        assert_is_whole(server, fixture)


def test_a_models_old_default_folder_opens_whole_and_follows_its_deployment(serve, root):
    assert files_with(root, b"a deleted secret")
    with serve():
        assert not files_with(root, b"a deleted secret")
    with serve("--served-model-name", "renamed") as server:
        assert_is_whole(server, ONE_MODEL)
        server.made("new")
        *_, last_old, new = server.by_prompt().values()
        page = server.http.get("/v1/videos", params={"after": new["id"], "limit": 1}).json()
        assert page["data"] == [last_old]


def test_a_folder_that_two_projects_shared_loses_nothing_and_mixes_up_no_model(serve, root, caplog):
    with serve(**project("b")) as b, serve(**project("a")) as a:
        jobs = b.by_prompt()
        assert maker_of(b.ended(jobs["queued for b by name"]["id"])) == "acme/film-b"
        assert "queued for b by name" not in a.by_prompt()
        finished, of_a, of_b = (jobs[key]["id"] for key in list(jobs)[:3])
        for server in (a, b):
            server.made("a later job")  # Jobs run oldest first, so the others were passed over.
            assert server.get(finished)["status"] == "completed"
            waiting = [server.get(of_a), server.get(of_b)]
            assert [job["status"] for job in waiting] == ["in_progress", "queued"]
            assert [job["notices"][0]["code"] for job in waiting] == ["model_unknown"] * 2
        assert a.content(finished).content == video_in(TWO_PROJECTS)
        a.http.delete(f"/v1/videos/{finished}")
        assert not files_with(root, b"finished by a")
    assert f"--adopt-job {of_a}" in caplog.text
    with serve("--adopt-job", of_a, **project("a")) as a:
        assert maker_of(a.ended(of_a)) == "acme/film-a"
        with serve("--adopt-job", "all", **project("b")) as b:
            assert maker_of(b.ended(of_b)) == "acme/film-b"
            assert b.get(of_a)["error"]["code"] == a.get(of_b)["error"]["code"] == "video_not_found"


def test_naming_the_shared_folder_as_the_job_dir_adopts_nothing(serve, root):
    with serve("--job-dir", root / TWO_PROJECTS.name, **project("a")) as server:
        server.made("a later job")
        assert server.by_prompt()["queued for b"]["status"] == "queued"


def test_a_damaged_row_of_format_1_fails_alone(serve, root):
    damage = "UPDATE jobs SET options = CAST(x'ff7b' AS TEXT) WHERE status = 'in_progress'"
    execute(root / ONE_MODEL.name, damage)
    with serve() as server:
        jobs = server.by_prompt()
        assert server.ended(jobs["wait gate"]["id"])["error"]["code"] == "job_damaged"
        assert server.ended(jobs["a queued dog"]["id"])["status"] == "completed"


def test_expired_failures_of_format_1_cost_the_start_no_files(serve, root, monkeypatch):
    rows = (f"('video_{number:032x}', 'failed', 1, 1, '{{}}', '{{}}')" for number in range(5000))
    execute(root / ONE_MODEL.name, f"INSERT INTO jobs VALUES {','.join(rows)}")
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    with serve() as server:
        assert server.made("a new cat")["status"] == "completed"
        assert len(server.by_prompt()) == 5
    assert len(syncs) < 50


def test_a_limit_on_undownloaded_videos_applies_to_migrated_ones(serve, root):
    with serve() as server:
        video = server.by_prompt()["a finished cat"]
        assert video["expires_at"] is None
    with serve("--undownloaded-job-ttl", 0) as server:
        assert server.get(video["id"])["error"]["code"] == "video_not_found"
        eventually(lambda: not files_with(root, b"a finished cat"))
    with serve("--undownloaded-job-ttl", 0, **project("a")) as server:
        assert "finished by a" in server.by_prompt()  # It has no model, so it may be another's.
