"""The video job store, without a server."""

import io
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from omni_core.api import OmniError
from omni_core.server.jobs.runner import default_folder
from omni_core.server.jobs.store import MAX_ATTEMPTS, Order, Store

FORMAT_1 = (Path(__file__).parent / "jobs/format-1.sql").read_text()
ORDER = Order({"prompt": "half a pair: \ud800", "seed": 2**63 - 1}, {"fps": 8}, {"a_image": b"png"})


def opened(folder, ttl=3600):
    return closing(Store(folder, ttl))


def execute(folder, script):
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as database:
        database.executescript(script)


def finish(store, id):
    store.begin(id)
    with store.scratch() as path:
        path.write_bytes(b"the whole video")
        store.complete(id, path, {})


def videos_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.mp4")}


def test_format_1_opens(tmp_path):
    execute(tmp_path, FORMAT_1)
    (tmp_path / "video_18d0000000000001aaaaaaaaaaaaaaaa.mp4").write_bytes(b"kept")
    with opened(tmp_path) as store:
        done, failed, cut_short, queued = store.page(None, 10, newest_first=False)
        assert (done["status"], done["progress"], done["size"]) == ("completed", 100, "32x16")
        assert store.file(done["id"]).read_bytes() == b"kept"
        assert (failed["status"], failed["error"]["message"]) == ("failed", "It broke.")
        assert store.waiting(10) == [cut_short["id"], queued["id"]]
        video, options, pictures = store.begin(cut_short["id"])
        assert (video["prompt"], video["seed"], options["num_frames"]) == ("a red cat", 3, 5)
        assert Image.open(io.BytesIO(pictures["input_reference"])).getpixel((0, 0)) == (255, 0, 0)
        assert store.add(ORDER, 10)["id"] > queued["id"]


def test_a_kill_at_any_moment_leaves_a_whole_store(tmp_path, monkeypatch):
    """A copy of the folder is what a kill would leave. One is made at each statement and sync."""
    folder, copies, connect, fsync = tmp_path / "jobs", [], sqlite3.connect, os.fsync
    promised = {None}

    def copy(*_):
        copies.append((shutil.copytree(folder, tmp_path / str(len(copies))), promised))

    def traced(*arguments, **keywords):
        (database := connect(*arguments, **keywords)).set_trace_callback(copy)
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", traced)
        patch.setattr(os, "fsync", lambda file: (copy(), fsync(file)))
        with opened(folder) as store:
            promised = {None, "queued"}
            id = store.add(ORDER, 1)["id"]
            promised = {"queued", "completed"}
            finish(store, id)
            promised = {"completed"}
            copy()
            promised = {"completed", None}
            store.delete(id)
            copy()
    assert any(path.name.startswith("partial") for own, _ in copies for path in own.iterdir())
    for own, statuses in copies:
        with opened(own) as store:
            status = (store.get(id) or {}).get("status")
            assert status in statuses
            whole = {f"{id}.mp4": b"the whole video"} if status == "completed" else {}
            assert videos_in(own) == whole
            assert store.begin(id) == (ORDER if status == "queued" else None)


def test_a_job_that_keeps_killing_the_server_fails(tmp_path):
    with opened(tmp_path) as store:
        id = store.add(ORDER, 1)["id"]
        for _ in range(2 * MAX_ATTEMPTS):  # An orderly stop does not count.
            store.begin(id)
            store.put_back(id)
    for _ in range(MAX_ATTEMPTS):
        with opened(tmp_path) as store:
            assert store.begin(id) == ORDER
    with opened(tmp_path) as store:
        assert store.get(id)["error"]["code"] == "interrupted"


def test_a_job_that_is_deleted_while_it_is_encoded_leaves_nothing(tmp_path):
    with opened(tmp_path) as store:
        id = store.add(ORDER._replace(pictures={"large": bytes(2**20)}), 1)["id"]
        with store.scratch() as path:
            store.delete(id)
            store.complete(id, path, {})
    assert videos_in(tmp_path) == {}
    assert (tmp_path / "jobs.sqlite").stat().st_size < 2**17


def test_only_ended_jobs_expire_and_only_our_files_go(tmp_path):
    (tmp_path / "holiday.mp4").write_bytes(b"not ours")
    with opened(tmp_path, ttl=0) as store:
        ended, waiting = (store.add(ORDER, 2)["id"] for _ in range(2))
        assert store.add(ORDER, 2) is None
        finish(store, ended)
        assert [video["id"] for video in store.page(None, 10, True)] == [waiting]
        store.expire()
    assert videos_in(tmp_path) == {"holiday.mp4": b"not ours"}


def overwrite(folder, offset):
    with (folder / "jobs.sqlite").open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 8192)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda own: execute(own, "PRAGMA user_version = 2"), "format 2.*Upgrade omni"),
        (lambda own: execute(own, "PRAGMA application_id = 0"), "another program's"),
        (lambda own: execute(own, "DROP TABLE inputs"), "cannot be used"),
        (lambda own: overwrite(own, 0), "damaged"),
        (lambda own: overwrite(own, 8192), "damaged|malformed"),
        (lambda own: (own / "jobs.sqlite").write_bytes(b""), "lost its jobs.sqlite"),
        (lambda own: (own / "jobs.sqlite").unlink(), "lost its jobs.sqlite"),
    ],
)
def test_a_store_that_cannot_be_trusted_is_left_untouched(tmp_path, damage, message):
    with opened(tmp_path) as store:
        finish(store, store.add(ORDER, 1)["id"])
    damage(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OmniError, match=f"({message}).*--job-dir"):
        Store(tmp_path, 0)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_default_folder_follows_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.chdir(tmp_path.parent)
    assert default_folder("a/wan").parent == tmp_path / ".local/state/omni/jobs"
    assert default_folder("a/wan") != default_folder("b/wan")
    assert default_folder(f"{tmp_path.name}/") == default_folder(str(tmp_path))
