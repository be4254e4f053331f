"""Keeps video jobs: their state in SQLite, and their content in files. Every method blocks.

A file is whole and on disk before its row says so, and a row goes before its files do. So a kill
can only leave a file too many, which the next start removes. A status is on disk before any client
is shown it, and only ever moves forward: queued, in progress, and then completed or failed.
"""

import os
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
from omni_core.server.jobs.job import UNFINISHED, JobOrder, JobOwner, VideoObject
from omni_core.server.jobs.locks import lock_folder, lock_parent, share_folder

MAX_ATTEMPTS = 3
"""How often a job is started before it fails, since it may be what kills the server."""
EXPIRY_BATCH = 200
"""How many expired jobs are deleted in one transaction."""

_IS_UNFINISHED = f"status IN {UNFINISHED}"
_IS_UNEXPIRED = "coalesce(expires_at > ?, 1)"  # Its parameter is the present time.
_SELECT_UNEXPIRED = f"SELECT id, status, expires_at, models FROM visible WHERE {_IS_UNEXPIRED}"


class Retention(NamedTuple):
    """A Retention says how long an ended job is kept, in seconds."""

    ttl: float
    """From its failure, or from its first whole download."""
    undownloaded_ttl: float | None = None
    """From its completion, while nobody has downloaded it. None is for ever."""


class JobStore:
    """A Store keeps the jobs in one folder, and holds that folder's lock until it is closed."""

    def __init__(
        self, folder: Path, retention: Retention, shared_as: Collection[JobOwner] | None = None
    ) -> None:
        """Opens the store, creating or migrating it if need be.

        Only one server may hold a store, unless each passes the models that it serves as
        `shared_as`. Each then sees only its models' jobs, and those whose model is unknown.
        """
        self.files = JobFiles(folder)
        self._retention = retention
        self._lock = threading.RLock()
        try:
            with ExitStack() as opening, ExitStack() as resources:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if shared_as is not None:
                    opening.enter_context(lock_parent(folder))
                directory = os.open(folder, os.O_RDONLY)
                resources.callback(os.close, directory)
                is_alone = lock_folder(directory, may_share=shared_as is not None)
                self._database = open_database(self.files)
                resources.callback(self._database.close)
                self._create_view(shared_as)
                if is_alone:  # Otherwise another server may be writing the files that look stray.
                    self._remove_stray_files()
                if shared_as is not None:
                    share_folder(directory)
                self._resources = resources.pop_all()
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
        """Closes the database and releases the folder."""
        with self._lock:
            self._resources.close()

    def get(self, job_id: str) -> VideoObject | None:
        """Returns a job, or None if it is unknown or has expired."""
        with self._lock:
            rows = self._query(f"{_SELECT_UNEXPIRED} AND id = ?", time.time(), job_id)
            return self._video_object(*rows[0]) if rows else None

    def page(self, after: str | None, count: int, newest_first: bool) -> list[VideoObject]:
        """Returns up to `count` jobs that follow the id `after` in the chosen order."""
        comparison, order = ("<", "DESC") if newest_first else (">", "ASC")
        follows = f"coalesce(id {comparison} ?, 1)"
        query = f"{_SELECT_UNEXPIRED} AND {follows} ORDER BY id {order} LIMIT ?"
        with self._lock:
            rows = self._query(query, time.time(), after, count)
            return [self._video_object(*row) for row in rows]

    def unfinished(self) -> dict[str, JobOwner]:
        """Returns the jobs that have a model and have not ended, oldest first."""
        query = f"SELECT id, models, stage_id FROM visible WHERE {_IS_UNFINISHED} ORDER BY id"
        rows = self._query(query)
        return {job_id: JobOwner(models, stage) for job_id, models, stage in rows if models}

    def without_model(self) -> list[VideoObject]:
        """Returns the jobs that came from format 1, and that no server has adopted."""
        rows = self._query(f"{_SELECT_UNEXPIRED} AND models IS NULL ORDER BY id", time.time())
        return [self._video_object(*row) for row in rows]

    def size(self) -> int:
        """Returns the bytes in the files of the jobs that have not expired."""
        query = f"SELECT total(bytes) FROM visible WHERE {_IS_UNEXPIRED}"
        return int(self._query(query, time.time())[0][0])

    def shared_stores(self) -> list[str]:
        """Returns the folders, beside this one, in which its deployment has jobs too."""
        return [name for (name,) in self._query("SELECT name FROM shared_stores ORDER BY name")]

    def add_shared_store(self, name: str) -> None:
        """Remembers that this deployment has jobs in the named folder too."""
        self._query("INSERT OR IGNORE INTO shared_stores VALUES (?)", name)

    def add(self, order: JobOrder, owner: JobOwner) -> VideoObject:
        """Queues a new job, and returns it once it is on disk."""
        record = {"video": order.video, "options": order.options, "inputs": [*order.inputs]}
        with self._lock:
            # Ids must sort by age even if the clock goes back, since a list pages by id. That
            # lets it go on after a job that has since been deleted.
            latest = self._query("SELECT id FROM visible ORDER BY id DESC LIMIT 1")
            earliest_ns = job.created_ns_of(latest[0][0]) + 1 if latest else 0
            job_id = job.new_job_id(max(time.time_ns(), earliest_ns))
            try:
                self.files.write_inputs(job_id, order.inputs)
                self.files.write_record(job_id, record)
                sync(self.files.folder)
                columns = "id, status, bytes, models, stage_id"
                values = job_id, "queued", self.files.size(job_id, *SUFFIXES), *owner
                self._query(f"INSERT INTO jobs ({columns}) VALUES (?, ?, ?, ?, ?)", *values)
            except BaseException:
                self.files.remove(job_id, *SUFFIXES)
                raise
        return job.video_object(job_id, "queued", None, record, awaits_adoption=False)

    def adopt(self, owners: Mapping[str, JobOwner]) -> None:
        """Gives a model to each of these jobs, unless it has one."""
        query = "UPDATE jobs SET models = ?, stage_id = ? WHERE id = ? AND models IS NULL"
        with self._transaction() as database:
            database.executemany(query, [(*owner, job_id) for job_id, owner in owners.items()])

    def begin(self, job_id: str) -> JobOrder | None:
        """Marks a job as in progress and returns its order, or None if it is deleted or has ended.

        If the job cannot run, this raises the error that it must fail with.
        """
        with self._lock:
            query = f"SELECT attempts >= ? FROM jobs WHERE id = ? AND {_IS_UNFINISHED}"
            rows = self._query(query, MAX_ATTEMPTS, job_id)
            if not rows:
                return None
            if self.files.path(job_id, FAILURE_MARK).exists():
                raise job.failure(job.STORAGE_FULL)
            [(is_out_of_attempts,)] = rows
            if is_out_of_attempts:
                cause = f"The server died {MAX_ATTEMPTS} times while making this video."
                message = f"{cause} Ask again, perhaps for a smaller one."
                raise job.failure({"code": "interrupted", "message": message})
            order = self._read_order(job_id)
            self._mark_in_progress(job_id, added_attempts=1)
        return order

    def refund_attempt(self, job_id: str) -> None:
        """Uncounts an attempt that ended through no fault of the job, which stays in progress."""
        self._mark_in_progress(job_id, added_attempts=-1)

    def complete(self, job_id: str, video_file: Path, changes: VideoObject) -> None:
        """Completes a job. `video_file` is a scratch file, which becomes its video."""
        sync(video_file)
        self._finish(job_id, changes | {"completed_at": int(time.time())}, video_file)

    def fail(self, job_id: str, error: Mapping[str, str]) -> None:
        """Records that a job has failed.

        If the disk refuses, this leaves a mark that takes no room, and raises. Call it again later.
        """
        try:
            self._finish(job_id, {"error": error}, None)
        except (OSError, sqlite3.Error):
            with self._lock:
                if self._is_unfinished(job_id):
                    self.files.path(job_id, FAILURE_MARK).touch(0o600)
                    sync(self.files.folder)
            raise

    def record_download(self, job_id: str) -> None:
        """Notes a whole download. The first starts the time for which a video is kept."""
        now = time.time()
        change = "UPDATE jobs SET downloaded = 1, expires_at = ?"
        query = f"{change} WHERE id = ? AND NOT downloaded AND {_IS_UNEXPIRED}"
        self._query(query, now + self._retention.ttl, job_id, now)

    def delete(self, *job_ids: str) -> None:
        """Deletes these jobs: first their rows, and then their files."""
        with self._transaction() as database:
            database.executemany("DELETE FROM jobs WHERE id = ?", [(job_id,) for job_id in job_ids])
        for job_id in job_ids:
            self.files.remove(job_id, *SUFFIXES)

    def expire(self) -> list[str]:
        """Deletes one batch of expired jobs, and returns their ids."""
        query = "SELECT id FROM visible WHERE expires_at <= ? LIMIT ?"
        expired = [job_id for (job_id,) in self._query(query, time.time(), EXPIRY_BATCH)]
        if expired:
            self.delete(*expired)
        return expired

    def set_missing_expiries(self) -> None:
        """Applies `undownloaded_ttl` to the videos that were completed or migrated without one.

        A video with no model is left alone, since it may be another project's.
        """
        ttl = self._retention.undownloaded_ttl
        if ttl is None:
            return
        unlimited = "status = 'completed' AND expires_at IS NULL AND models IS NOT NULL"
        with self._transaction() as database:
            for row in self._query(f"{_SELECT_UNEXPIRED} AND {unlimited}", time.time()):
                completed_at = self._video_object(*row)["completed_at"]
                since = completed_at if isinstance(completed_at, int) else time.time()
                query = "UPDATE jobs SET expires_at = ? WHERE id = ?"
                database.execute(query, (since + ttl, row[0]))

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database as database:
            database.execute("BEGIN IMMEDIATE")  # Other servers of a shared store wait too.
            yield database

    def _is_unfinished(self, job_id: str) -> bool:
        return bool(self._query(f"SELECT 1 FROM jobs WHERE id = ? AND {_IS_UNFINISHED}", job_id))

    def _mark_in_progress(self, job_id: str, added_attempts: int) -> None:
        update = "UPDATE jobs SET status = 'in_progress', attempts = attempts + ?"
        self._query(f"{update} WHERE id = ? AND {_IS_UNFINISHED}", added_attempts, job_id)

    def _read_order(self, job_id: str) -> JobOrder:
        match self.files.read_record(job_id):
            case {
                "video": {"prompt": str() | None, "seed": int()} as video,
                "options": dict(options),
                "inputs": list(names),
            }:
                with suppress(FileNotFoundError, KeyError, zipfile.BadZipFile):
                    return JobOrder(dict(video), options, self.files.read_inputs(job_id, names))
        raise job.failure(job.DAMAGED)

    def _video_object(
        self, job_id: str, status: str, expires_at: object, models: object
    ) -> VideoObject:
        record = {}
        with suppress(OSError):  # One unreadable file must not fail a whole list.
            record = self.files.read_record(job_id)
        if status in UNFINISHED and self.files.path(job_id, FAILURE_MARK).exists():
            status = "failed"
            record |= {"outcome": {"error": job.STORAGE_FULL}}
        return job.video_object(job_id, status, expires_at, record, awaits_adoption=models is None)

    def _finish(self, job_id: str, outcome: Mapping[str, object], video_file: Path | None) -> None:
        """Ends a job: as completed if there is a video, and otherwise as failed."""
        status = "completed" if video_file else "failed"
        ttl = self._retention.undownloaded_ttl if video_file else self._retention.ttl
        with self._transaction() as database:
            if not self._is_unfinished(job_id):
                return
            if video_file:
                video_file.replace(self.files.path(job_id, VIDEO))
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

    def _create_view(self, shared_as: Collection[JobOwner] | None) -> None:
        """Creates the view `visible`, without other servers' jobs or rows whose id is damaged."""
        condition = f"typeof(id) = 'text' AND id GLOB 'video_{'[0-9a-f]' * 32}'"
        if shared_as is not None:
            served_models = [
                self._query("SELECT quote(?)", owner.models)[0][0] for owner in shared_as
            ]
            condition += f" AND (models IS NULL OR models IN ({', '.join(served_models)}))"
        self._query(f"CREATE TEMP VIEW visible AS SELECT * FROM jobs WHERE {condition}")

    def _remove_stray_files(self) -> None:
        """Removes what a kill left behind. It only deletes, since the disk may be full."""
        self.files.remove_scratch()
        statuses = dict(self._query("SELECT id, status FROM jobs"))
        unwanted: dict[str | None, Collection[str]] = {
            None: SUFFIXES,  # The job has no row.
            "queued": [VIDEO],
            "in_progress": [VIDEO],
            "completed": [INPUTS, FAILURE_MARK],
            "failed": [INPUTS, FAILURE_MARK, VIDEO],
        }
        for path in self.files.job_paths():
            if path.suffix in unwanted.get(statuses.get(path.stem), ()):
                path.unlink()
