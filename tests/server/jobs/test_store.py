"""The video job store, without a server."""

import errno
import fcntl
import io
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from PIL import Image

from omni_core.api import OmniError
from omni_core.server.jobs import database
from omni_core.server.jobs.job import JobOrder, JobOwner
from omni_core.server.jobs.ownership import default_root
from omni_core.server.jobs.store import MAX_ATTEMPTS, JobStore, Retention
from support.jobs import FIXTURES, execute, files_with

FORMAT_1 = (FIXTURES / "format-1.sql").read_text()
ORDER = JobOrder(
    {"prompt": "half a pair: \ud800", "seed": 2**63 - 1}, {"fps": 8}, {"a_image": b"png"}
)
OWNER = JobOwner('["acme/film-a"]', 0)


def opened(folder, ttl=3600, undownloaded_ttl=None):
    return closing(JobStore(folder, Retention(ttl, undownloaded_ttl)))


@pytest.mark.parametrize("state", [None, "", "relative", "/elsewhere"])
def test_default_stores_are_where_earlier_releases_put_them(monkeypatch, tmp_path, state):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    if state is not None:
        monkeypatch.setenv("XDG_STATE_HOME", state)
    parent = state if state == "/elsewhere" else tmp_path / ".local/state"
    assert str(default_root()) == f"{parent}/omni/jobs"


def test_the_lock_of_an_earlier_release_and_ours_exclude_each_other(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        with opened(tmp_path), pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(OmniError, match="Another server is using"):
            opened(tmp_path)
    finally:
        os.close(descriptor)


def finish(store, id):
    store.begin(id)
    with store.files.scratch(".mp4") as path:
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
        assert store.files.path(done["id"], ".mp4").read_bytes() == b"kept"
        assert (failed["status"], failed["error"]["message"]) == ("failed", "It broke.")
        store.adopt({video["id"]: OWNER for video in store.without_model()})
        assert list(store.unfinished()) == [cut_short["id"], queued["id"]]
        video, options, pictures = store.begin(cut_short["id"])
        assert (video["prompt"], video["seed"], options["num_frames"]) == ("a red cat", 3, 5)
        assert Image.open(io.BytesIO(pictures["input_reference"])).getpixel((0, 0)) == (255, 0, 0)
        assert store.add(ORDER, OWNER)["id"] > queued["id"]


def test_a_kill_at_any_moment_leaves_a_whole_store(tmp_path, monkeypatch):
    """A copy of the folder is what a kill would leave. One is made at each statement and sync."""
    folder, copies, connect, fsync = tmp_path / "jobs", [], sqlite3.connect, os.fsync
    promised = {None}

    def copy(*_):
        copies.append((shutil.copytree(folder, tmp_path / str(len(copies))), promised))

    def traced(*arguments, **keywords):
        (connection := connect(*arguments, **keywords)).set_trace_callback(copy)
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", traced)
        patch.setattr(os, "fsync", lambda file: (copy(), fsync(file)))
        with opened(folder) as store:
            promised = {None, "queued"}
            id = store.add(ORDER, OWNER)["id"]
            promised = {"queued", "in_progress", "completed"}
            finish(store, id)
            promised = {"completed"}
            copy()
            promised = {"completed", None}
            store.delete(id)
            copy()
    assert any(path.name.startswith("partial") for copied, _ in copies for path in copied.iterdir())
    for copied, statuses in copies:
        with opened(copied) as store:
            status = (store.get(id) or {}).get("status")
            assert status in statuses
            whole = {f"{id}.mp4": b"the whole video"} if status == "completed" else {}
            assert videos_in(copied) == whole
            assert store.begin(id) == (ORDER if status in ("queued", "in_progress") else None)
            assert bool(files_with(copied, b"half a pair")) == (status is not None)


def test_a_job_that_keeps_killing_the_server_fails(tmp_path):
    with opened(tmp_path) as store:
        id = store.add(ORDER, OWNER)["id"]
        for _ in range(2 * MAX_ATTEMPTS):  # An orderly stop does not count.
            store.begin(id)
            store.refund_attempt(id)
    for _ in range(MAX_ATTEMPTS):
        with opened(tmp_path) as store:
            assert store.begin(id) == ORDER
    with opened(tmp_path) as store, pytest.raises(OmniError, match="died 3 times") as failure:
        store.begin(id)
    assert failure.value.code == "interrupted"


def test_a_job_that_has_begun_is_never_queued_again(tmp_path):
    with opened(tmp_path) as store:
        stopped, killed = (store.add(ORDER, OWNER)["id"] for _ in range(2))
        store.begin(stopped)
        store.refund_attempt(stopped)
        store.begin(killed)
    with opened(tmp_path) as store:
        assert [video["status"] for video in store.page(None, 9, True)] == ["in_progress"] * 2
        assert list(store.unfinished()) == [stopped, killed]


def test_a_job_that_is_deleted_while_it_is_encoded_leaves_nothing(tmp_path):
    with opened(tmp_path) as store:
        id = store.add(ORDER, OWNER)["id"]
        with store.files.scratch(".mp4") as path:
            store.delete(id)
            store.complete(id, path, {})
    assert not list(tmp_path.glob("video_*"))


def test_only_ended_jobs_expire_and_only_our_files_go(tmp_path):
    (tmp_path / "holiday.mp4").write_bytes(b"not ours")
    with opened(tmp_path, undownloaded_ttl=0) as store:
        ended, waiting = (store.add(ORDER, OWNER)["id"] for _ in range(2))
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
        (lambda folder: execute(folder, "PRAGMA user_version = 3"), "format 3.*Upgrade omni"),
        (lambda folder: execute(folder, "PRAGMA application_id = 0"), "another program's"),
        (lambda folder: execute(folder, "DROP TABLE jobs"), "cannot be used"),
        (lambda folder: overwrite(folder, 0), "damaged"),
        (lambda folder: overwrite(folder, 8192), "damaged|malformed"),
        (lambda folder: (folder / "jobs.sqlite").write_bytes(b""), "lost its jobs.sqlite"),
        (lambda folder: (folder / "jobs.sqlite").unlink(), "lost its jobs.sqlite"),
    ],
)
def test_a_store_that_cannot_be_trusted_is_left_untouched(tmp_path, damage, message):
    with opened(tmp_path) as store:
        finish(store, store.add(ORDER, OWNER)["id"])
    damage(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OmniError, match=f"({message}).*--job-dir"):
        JobStore(tmp_path, Retention(0))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_kill_at_any_moment_of_a_migration_loses_nothing(tmp_path, monkeypatch):
    (original,) = FIXTURES.glob("format-1/film-a-*")
    folder, copies, fsync = shutil.copytree(original, tmp_path / "jobs"), [], os.fsync

    copying = threading.Lock()

    def copy_and_sync(file):
        with copying:
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
        fsync(file)

    def contents(store):
        jobs = store.page(None, 10, True)
        return jobs, [store.begin(job["id"]) for job in jobs], videos_in(store.files.folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_and_sync)
        store = JobStore(folder, Retention(0))
    with closing(store):
        whole = contents(store)
    assert (len(whole[0]), len(whole[2])) == (4, 1)
    assert len(copies) > 4
    for record in copies[1].glob("*.json"):  # A power cut may leave these half written.
        record.write_text("{")
    for copy in copies:
        with opened(copy) as store:
            assert contents(store) == whole


def format_1_copy(tmp_path):
    (original,) = FIXTURES.glob("format-1/film-a-*")
    return shutil.copytree(original, tmp_path / "jobs")


@pytest.mark.parametrize("syncs_with_room", [0, 1, 3])
def test_a_migration_on_a_full_disk_leaves_the_store_as_it_was(
    tmp_path, monkeypatch, syncs_with_room
):
    folder, room = format_1_copy(tmp_path), iter(range(syncs_with_room))
    before = {path: path.read_bytes() for path in folder.iterdir()}

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OmniError, match=r"No space left.*is as it was"):
            JobStore(folder, Retention(0))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    with opened(folder) as store:
        assert len(store.page(None, 10, True)) == 4


def test_a_server_that_starts_during_anothers_migration_waits_for_it(tmp_path, monkeypatch):
    folder, copy, second = format_1_copy(tmp_path), database.copy_format_1, []

    def shared():
        return closing(JobStore(folder, Retention(0), shared_as=[OWNER]))

    def copy_as_another_starts(*arguments):
        second.append(threads.submit(shared))
        wait(second, timeout=0.2)
        copy(*arguments)

    monkeypatch.setattr(database, "copy_format_1", copy_as_another_starts)
    with ThreadPoolExecutor() as threads, shared() as one, second[0].result() as other:
        assert len(second) == 1
        assert len(one.page(None, 10, True)) == 4
        assert other.page(None, 10, True) == one.page(None, 10, True)
