"""Keeps video jobs in SQLite, and their files beside it. Every method blocks.

A file is whole and on disk before its row says so, and a row goes before its file does. So a kill
can only leave a file too many, which the next start removes.
"""

import fcntl
import json
import os
import re
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from omni_core.api import OmniError
from omni_core.server.jobs.database import ID, open_database

MAX_ATTEMPTS = 3
"""A job may be what kills the server."""

_UNFINISHED = "status IN ('queued', 'in_progress')"
_SHOWN = "SELECT id, status, expires_at, video FROM jobs WHERE coalesce(expires_at > ?, 1)"

Shown = dict[str, Any]
"""OpenAI's video object."""


class Order(NamedTuple):
    """What a job needs in order to run."""

    video: Shown
    options: dict[str, Any]
    pictures: dict[str, bytes]


class Store:
    def __init__(self, folder: Path, ttl: float) -> None:
        self.folder, self._ttl, self._lock = folder, ttl, threading.RLock()
        try:
            with ExitStack() as held:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                self._directory = os.open(folder, os.O_RDONLY)
                held.callback(os.close, self._directory)
                fcntl.flock(self._directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._database = open_database(folder)
                held.callback(self._database.close)
                self._recover()
                self._held = held.pop_all()
        except BlockingIOError:
            raise OmniError(
                f"Another server is using the job store {folder}. Stop it, or give this one "
                "another --job-dir."
            ) from None
        except (OSError, sqlite3.Error, ValueError) as error:
            raise OmniError(
                f"Cannot open the job store {folder} ({error}). Check the disk and the folder, or "
                "give another --job-dir."
            ) from None

    def close(self) -> None:
        with self._lock:
            self._held.close()

    def unfinished(self) -> int:
        return int(self._run(f"SELECT count(*) FROM jobs WHERE {_UNFINISHED}")[0][0])

    def add(self, order: Order, most: int) -> Shown | None:
        """None if there are `most` unfinished jobs."""
        with self._lock:
            if self.unfinished() >= most:
                return None
            # Ids sort by age, so a list can go on after one that has since been deleted.
            latest = self._run("SELECT max(id) FROM jobs")[0][0]
            moment = max(time.time_ns(), int(latest[6:22], 16) + 1 if latest else 0)
            id = f"video_{moment:016x}{secrets.token_hex(8)}"
            with self._database as database:
                database.execute(
                    "INSERT INTO jobs (id, status, video, options) VALUES (?, 'queued', ?, ?)",
                    (id, video := json.dumps(order.video), json.dumps(order.options)),
                )
                rows = [(id, *picture) for picture in order.pictures.items()]
                database.executemany("INSERT INTO inputs VALUES (?, ?, ?)", rows)
        return _shown(id, "queued", None, video)

    def get(self, id: str) -> Shown | None:
        rows = self._run(f"{_SHOWN} AND id = ?", time.time(), id)
        return _shown(*rows[0]) if rows else None

    def page(self, after: str | None, count: int, newest_first: bool) -> list[Shown]:
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        query = f"{_SHOWN} AND coalesce(id {beyond} ?, 1) ORDER BY id {order} LIMIT ?"
        return [_shown(*row) for row in self._run(query, time.time(), after, count)]

    def waiting(self, count: int) -> list[str]:
        query = "SELECT id FROM jobs WHERE status = 'queued' ORDER BY id LIMIT ?"
        return [id for (id,) in self._run(query, count)]

    def begin(self, id: str) -> Order | None:
        """None if it has been deleted, or has ended."""
        with self._lock:
            rows = self._run(
                "SELECT video, options FROM jobs WHERE id = ? AND status = 'queued'", id
            )
            if not rows:
                return None
            self._set(id, "in_progress", attempts=1)
            pictures = dict(self._run("SELECT name, png FROM inputs WHERE job = ?", id))
        return Order(json.loads(rows[0][0]), json.loads(rows[0][1]), pictures)

    def put_back(self, id: str) -> None:
        """For a job that was stopped through no fault of its own."""
        self._set(id, "queued", attempts=-1)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A file to encode into."""
        path = self.folder / f"partial_{secrets.token_hex(16)}.mp4"
        try:
            path.touch(0o600)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def complete(self, id: str, scratch: Path, changes: Shown) -> None:
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        with self._lock:
            if self._run(f"SELECT 1 FROM jobs WHERE id = ? AND {_UNFINISHED}", id):
                scratch.replace(self.file(id))
                try:
                    os.fsync(self._directory)
                    ending = {"progress": 100, "completed_at": int(time.time())}
                    self._end(id, "completed", changes | ending)
                except BaseException:
                    self.file(id).unlink()
                    raise

    def fail(self, id: str, code: str, message: str) -> None:
        self._end(id, "failed", {"error": {"code": code, "message": message}})

    def delete(self, id: str) -> None:
        with self._lock:
            if self._run("SELECT 1 FROM jobs WHERE id = ?", id):
                self._run("DELETE FROM jobs WHERE id = ?", id)
                self.file(id).unlink(missing_ok=True)

    def expire(self) -> None:
        for (id,) in self._run("SELECT id FROM jobs WHERE expires_at <= ?", time.time()):
            self.delete(id)

    def file(self, id: str) -> Path:
        return self.folder / f"{id}.mp4"

    def _run(self, query: str, *values: object) -> list[Any]:
        with self._lock, self._database as database:
            return database.execute(query, values).fetchall()

    def _set(self, id: str, status: str, attempts: int) -> None:
        change = "UPDATE jobs SET status = ?, attempts = attempts + ?"
        self._run(f"{change} WHERE id = ? AND {_UNFINISHED}", status, attempts, id)

    def _end(self, id: str, status: str, changes: Mapping[str, object]) -> None:
        with self._lock, self._database as database:
            query = f"SELECT video FROM jobs WHERE id = ? AND {_UNFINISHED}"
            for (video,) in database.execute(query, (id,)).fetchall():
                database.execute(
                    "UPDATE jobs SET status = ?, expires_at = ?, video = ? WHERE id = ?",
                    (status, time.time() + self._ttl, json.dumps(json.loads(video) | changes), id),
                )
                database.execute("DELETE FROM inputs WHERE job = ?", (id,))

    def _recover(self) -> None:
        """Files go first, since the disk may be full."""
        kept = {id for (id,) in self._run("SELECT id FROM jobs WHERE status = 'completed'")}
        for path in self.folder.iterdir():
            is_ours = re.fullmatch(rf"({ID}|partial_[0-9a-f]{{32}})\.mp4", path.name)
            if is_ours and path.stem not in kept:
                path.unlink()
        for id, attempts in self._run("SELECT id, attempts FROM jobs WHERE status = 'in_progress'"):
            if attempts < MAX_ATTEMPTS:
                self._set(id, "queued", attempts=0)
            else:
                cause = f"The server died {attempts} times while making this video."
                self.fail(id, "interrupted", f"{cause} Ask again, perhaps for a smaller one.")


def _shown(id: str, status: str, expires_at: float | None, video: str) -> Shown:
    return {
        "id": id,
        "object": "video",
        "status": status,
        "progress": 0,
        "completed_at": None,
        "expires_at": expires_at and int(expires_at),
        "error": None,
        **json.loads(video),
    }
