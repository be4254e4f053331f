"""Keeps video jobs: their state in SQLite, and their content in files. Every method blocks.

A file is whole and on disk before its row says so, and a row goes before its files do. So a kill
can only leave a file too many, which the next start removes. A status is on disk before any client
is shown it, and only ever moves forward: queued, in progress, and then completed or failed.
"""

import fcntl
import os
import secrets
import sqlite3
import threading
import time
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from omni_core.api import OmniError
from omni_core.server.jobs import job
from omni_core.server.jobs.database import open_database
from omni_core.server.jobs.files import (
    FAILURE_MARK,
    INPUTS,
    RECORD,
    SUFFIXES,
    VIDEO,
    JobFiles,
    sync,
)
from omni_core.server.jobs.job import UNFINISHED, Order, Owner, VideoObject

MAX_ATTEMPTS = 3
"""A job may be what kills the server."""
EXPIRY_BATCH = 200
"""How many expired jobs are deleted in one transaction."""

_IS_UNFINISHED = f"status IN {UNFINISHED}"
_IS_KEPT = "coalesce(expires_at > ?, 1)"
_SHOWN = f"SELECT id, status, expires_at, models FROM visible WHERE {_IS_KEPT}"


class Retention(NamedTuple):
    """How long an ended job is kept, in seconds."""

    ttl: float
    """From its failure, or from its first whole download."""
    undownloaded_ttl: float | None = None
    """From its completion, while nobody has downloaded it. None is for ever."""


class Store:
    def __init__(
        self, folder: Path, retention: Retention, shared_as: Collection[Owner] | None = None
    ) -> None:
        """One server holds a store, unless each gives `shared_as`, the models that it serves.
        Then it sees those models' jobs, and the jobs whose model is unknown."""
        self.files, self._retention, self._lock = JobFiles(folder), retention, threading.RLock()
        try:
            with ExitStack() as opening, ExitStack() as held:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if shared_as is not None:
                    opening.enter_context(_turn_to_open(folder))
                directory = os.open(folder, os.O_RDONLY)
                held.callback(os.close, directory)
                is_alone = _lock_folder(directory, may_share=shared_as is not None)
                self._database = open_database(self.files)
                held.callback(self._database.close)
                self._create_view(shared_as)
                if is_alone:  # Otherwise another server may be writing the files that look stray.
                    self._remove_stray_files()
                if shared_as is not None:
                    fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self._held = held.pop_all()
        except BlockingIOError:
            raise OmniError(
                f"Another server is using the job store {folder}. Stop it, or give this one "
                "another --job-dir."
            ) from None
        except (OSError, sqlite3.Error) as error:
            raise OmniError(
                f"Cannot open the job store {folder} ({error}). Check the disk and the folder, or "
                "give another --job-dir."
            ) from None

    def close(self) -> None:
        with self._lock:
            self._held.close()

    def get(self, job_id: str) -> VideoObject | None:
        with self._lock:
            rows = self._run(f"{_SHOWN} AND id = ?", time.time(), job_id)
            return self._shown(*rows[0]) if rows else None

    def page(self, after: str | None, count: int, newest_first: bool) -> list[VideoObject]:
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        query = f"{_SHOWN} AND coalesce(id {beyond} ?, 1) ORDER BY id {order} LIMIT ?"
        with self._lock:
            return [self._shown(*row) for row in self._run(query, time.time(), after, count)]

    def unfinished(self) -> dict[str, Owner]:
        """The jobs that have a model and have not ended, oldest first."""
        query = f"SELECT id, models, stage_id FROM visible WHERE {_IS_UNFINISHED} ORDER BY id"
        rows = self._run(query)
        return {job_id: Owner(models, stage) for job_id, models, stage in rows if models}

    def without_model(self) -> list[VideoObject]:
        """The jobs that came from format 1, and that no server has adopted."""
        rows = self._run(f"{_SHOWN} AND models IS NULL ORDER BY id", time.time())
        return [self._shown(*row) for row in rows]

    def size(self) -> int:
        """The bytes in the files of the jobs that have not expired."""
        query = f"SELECT total(bytes) FROM visible WHERE {_IS_KEPT}"
        return int(self._run(query, time.time())[0][0])

    def shared_stores(self) -> list[str]:
        """The folders, beside this one, in which its deployment has jobs too."""
        return [name for (name,) in self._run("SELECT name FROM shared_stores ORDER BY name")]

    def add_shared_store(self, name: str) -> None:
        self._run("INSERT OR IGNORE INTO shared_stores VALUES (?)", name)

    def add(self, order: Order, owner: Owner) -> VideoObject:
        record = {"video": order.video, "options": order.options, "inputs": [*order.inputs]}
        with self._lock:
            # Ids sort by age, so a list can go on after one that has since been deleted.
            latest = self._run("SELECT id FROM visible ORDER BY id DESC LIMIT 1")
            moment = max(time.time_ns(), int(latest[0][0][6:22], 16) + 1 if latest else 0)
            job_id = f"video_{moment:016x}{secrets.token_hex(8)}"
            try:
                self.files.write_inputs(job_id, order.inputs)
                self.files.write_record(job_id, record)
                sync(self.files.folder)
                columns = "id, status, bytes, models, stage_id"
                values = job_id, "queued", self.files.size(job_id, *SUFFIXES), *owner
                self._run(f"INSERT INTO jobs ({columns}) VALUES (?, ?, ?, ?, ?)", *values)
            except BaseException:
                self.files.remove(job_id, *SUFFIXES)
                raise
        return job.video_object(job_id, "queued", None, record, is_held=False)

    def adopt(self, owners: Mapping[str, Owner]) -> None:
        """Gives a model to each of these jobs, unless it has one."""
        query = "UPDATE jobs SET models = ?, stage_id = ? WHERE id = ? AND models IS NULL"
        with self._transaction() as database:
            database.executemany(query, [(*owner, job_id) for job_id, owner in owners.items()])

    def begin(self, job_id: str) -> Order | None:
        """None if it has been deleted, or has ended. Raises what it must fail with, if anything."""
        with self._lock:
            query = f"SELECT attempts >= ? FROM jobs WHERE id = ? AND {_IS_UNFINISHED}"
            if not (rows := self._run(query, MAX_ATTEMPTS, job_id)):
                return None
            if self.files.path(job_id, FAILURE_MARK).exists():
                raise job.failure(job.STORAGE_FULL)
            if rows[0][0]:
                cause = f"The server died {MAX_ATTEMPTS} times while making this video."
                message = f"{cause} Ask again, perhaps for a smaller one."
                raise job.failure({"code": "interrupted", "message": message})
            order = self._read_order(job_id)
            self._count_attempt(job_id, 1)
        return order

    def put_back(self, job_id: str) -> None:
        """For a job that was stopped through no fault of its own. It stays in progress."""
        self._count_attempt(job_id, -1)

    def complete(self, job_id: str, encoded: Path, changes: VideoObject) -> None:
        """`encoded` is a scratch file, which becomes the job's video."""
        sync(encoded)
        self._end(job_id, changes | {"completed_at": int(time.time())}, encoded)

    def fail(self, job_id: str, error: Mapping[str, str]) -> None:
        """If the disk refuses, it leaves a mark that takes no room, and raises. Call it again."""
        try:
            self._end(job_id, {"error": error}, None)
        except (OSError, sqlite3.Error):
            with self._lock:
                if self._is_unfinished(job_id):
                    self.files.path(job_id, FAILURE_MARK).touch(0o600)
                    sync(self.files.folder)
            raise

    def record_download(self, job_id: str) -> None:
        """The first whole download starts the time for which a video is kept."""
        now, change = time.time(), "UPDATE jobs SET downloaded = 1, expires_at = ?"
        query = f"{change} WHERE id = ? AND NOT downloaded AND {_IS_KEPT}"
        self._run(query, now + self._retention.ttl, job_id, now)

    def delete(self, *job_ids: str) -> None:
        with self._transaction() as database:
            database.executemany("DELETE FROM jobs WHERE id = ?", zip(job_ids))
        for job_id in job_ids:
            self.files.remove(job_id, *SUFFIXES)

    def expire(self) -> list[str]:
        """Deletes one batch of expired jobs, and returns their ids."""
        query = "SELECT id FROM visible WHERE expires_at <= ? LIMIT ?"
        expired = [job_id for (job_id,) in self._run(query, time.time(), EXPIRY_BATCH)]
        if expired:
            self.delete(*expired)
        return expired

    def limit_undownloaded(self) -> None:
        """Gives `undownloaded_ttl` to the videos that were completed, or migrated, without it.

        A video with no model is left alone, since it may be another project's.
        """
        if (ttl := self._retention.undownloaded_ttl) is None:
            return
        unlimited = "status = 'completed' AND expires_at IS NULL AND models IS NOT NULL"
        with self._transaction() as database:
            for row in self._run(f"{_SHOWN} AND {unlimited}", time.time()):
                completed_at = self._shown(*row)["completed_at"]
                since = completed_at if isinstance(completed_at, int) else time.time()
                query = "UPDATE jobs SET expires_at = ? WHERE id = ?"
                database.execute(query, (since + ttl, row[0]))

    def _run(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database as database:
            database.execute("BEGIN IMMEDIATE")  # Other servers of a shared store wait too.
            yield database

    def _is_unfinished(self, job_id: str) -> bool:
        return bool(self._run(f"SELECT 1 FROM jobs WHERE id = ? AND {_IS_UNFINISHED}", job_id))

    def _count_attempt(self, job_id: str, change: int) -> None:
        update = "UPDATE jobs SET status = 'in_progress', attempts = attempts + ?"
        self._run(f"{update} WHERE id = ? AND {_IS_UNFINISHED}", change, job_id)

    def _read_order(self, job_id: str) -> Order:
        match self.files.read_record(job_id):
            case {
                "video": {"prompt": str() | None, "seed": int()} as video,
                "options": dict(options),
                "inputs": list(names),
            }:
                with suppress(FileNotFoundError, KeyError, zipfile.BadZipFile):
                    return Order(dict(video), options, self.files.read_inputs(job_id, names))
        raise job.failure(job.DAMAGED)

    def _shown(self, job_id: str, status: str, expires_at: object, models: object) -> VideoObject:
        record = {}
        with suppress(OSError):  # One unreadable file must not fail a whole list.
            record = self.files.read_record(job_id)
        if status in UNFINISHED and self.files.path(job_id, FAILURE_MARK).exists():
            status, record = "failed", record | {"outcome": {"error": job.STORAGE_FULL}}
        return job.video_object(job_id, status, expires_at, record, is_held=models is None)

    def _end(self, job_id: str, outcome: Mapping[str, object], encoded: Path | None) -> None:
        """It has completed if it has a video, and has failed if not."""
        status = "completed" if encoded else "failed"
        ttl = self._retention.undownloaded_ttl if encoded else self._retention.ttl
        with self._transaction() as database:
            if not self._is_unfinished(job_id):
                return
            if encoded:
                encoded.replace(self.files.path(job_id, VIDEO))
            else:
                self.files.remove(job_id, VIDEO)  # An attempt to complete it may have left one.
            self.files.write_record(job_id, self.files.read_record(job_id) | {"outcome": outcome})
            sync(self.files.folder)
            expires_at = None if ttl is None else time.time() + ttl
            database.execute(
                "UPDATE jobs SET status = ?, expires_at = ?, bytes = ? WHERE id = ?",
                (status, expires_at, self.files.size(job_id, RECORD, VIDEO), job_id),
            )
        self.files.remove(job_id, INPUTS, FAILURE_MARK)

    def _create_view(self, shared_as: Collection[Owner] | None) -> None:
        """`visible` leaves out other servers' jobs, and any row whose id is damaged."""
        condition = f"typeof(id) = 'text' AND id GLOB 'video_{'[0-9a-f]' * 32}'"
        if shared_as is not None:
            ours = [self._run("SELECT quote(?)", owner.models)[0][0] for owner in shared_as]
            condition += f" AND (models IS NULL OR models IN ({', '.join(ours)}))"
        self._run(f"CREATE TEMP VIEW visible AS SELECT * FROM jobs WHERE {condition}")

    def _remove_stray_files(self) -> None:
        """Removes what a kill left behind. It writes nothing, since the disk may be full."""
        self.files.remove_scratch()
        statuses = dict(self._run("SELECT id, status FROM jobs"))
        unwanted: dict[str | None, Collection[str]] = {
            None: SUFFIXES,
            "queued": [VIDEO],
            "in_progress": [VIDEO],
            "completed": [INPUTS, FAILURE_MARK],
            "failed": [INPUTS, FAILURE_MARK, VIDEO],
        }
        for path in self.files.by_job():
            if path.suffix in unwanted.get(statuses.get(path.stem), ()):
                path.unlink()


@contextmanager
def _turn_to_open(folder: Path) -> Iterator[None]:
    """Servers open shared stores one at a time, so each waits for a migration that has begun."""
    parent = os.open(folder.parent, os.O_RDONLY)
    try:
        fcntl.flock(parent, fcntl.LOCK_EX)
        yield
    finally:
        os.close(parent)


def _lock_folder(directory: int, may_share: bool) -> bool:
    """Whether this process has the folder to itself."""
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not may_share:
            raise
        fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    return True
