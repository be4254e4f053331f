"""Opens a job folder's database, or refuses it untouched. docs/serve-pictures.md has the format."""

import os
import re
import sqlite3
from contextlib import ExitStack
from pathlib import Path

from omni_core.api import OmniError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"omni")
NAME = "jobs.sqlite"
ID = r"video_[0-9a-f]{32}"

_SCHEMA = f"""
BEGIN;
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE jobs (
  id TEXT PRIMARY KEY,
  status TEXT NOT NULL,
  attempts INTEGER NOT NULL DEFAULT 0,
  expires_at REAL,
  video TEXT NOT NULL,
  options TEXT NOT NULL
);
CREATE INDEX jobs_by_status ON jobs (status, id);
CREATE INDEX jobs_by_expiry ON jobs (expires_at);
CREATE TABLE inputs (
  job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
  name TEXT NOT NULL,
  png BLOB NOT NULL,
  PRIMARY KEY (job, name)
);
COMMIT;
"""
# A journal that keeps its space lets a job fail, or be deleted, on a full disk.
_SETTINGS = """
PRAGMA journal_mode = PERSIST;
PRAGMA journal_size_limit = 4194304;
PRAGMA synchronous = FULL;
PRAGMA foreign_keys = ON;
"""
_COLUMNS = (
    "SELECT id, status, attempts, expires_at, video, options, job, name, png FROM jobs, inputs "
    "LIMIT 0"
)


def open_database(folder: Path) -> sqlite3.Connection:
    """The caller holds the folder's lock."""
    path = folder / NAME
    has_videos = any(re.fullmatch(rf"{ID}\.mp4", own.name) for own in folder.iterdir())
    if path.exists() and path.stat().st_size:
        _check_header(path)
    elif has_videos:
        raise _refusal(folder, f"has videos but has lost its {NAME}")
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    with ExitStack() as failing:
        database = sqlite3.connect(path, check_same_thread=False)
        failing.callback(database.close)
        try:
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise _refusal(folder, "is damaged")
            # Asked only now, since SQLite may just have undone a creation that was cut short.
            if database.execute("PRAGMA user_version").fetchone() == (0,):
                database.executescript(_SCHEMA)
            database.execute(_COLUMNS)
            database.executescript(_SETTINGS)
        except sqlite3.DatabaseError as error:
            raise _refusal(folder, f"cannot be used ({error})") from None
        failing.pop_all()
    return database


def _check_header(path: Path) -> None:
    """Without SQLite, which may write to a database in order to read it."""
    with path.open("rb") as file:
        header = file.read(100)
    version, owner = int.from_bytes(header[60:64]), int.from_bytes(header[68:72])
    if not header.startswith(b"SQLite format 3\0") or owner != APPLICATION_ID or not version:
        raise _refusal(path.parent, f"has a {NAME} that is damaged, or is another program's")
    if version > FORMAT:
        raise OmniError(
            f"The job store {path.parent} has format {version}, and this omni reads up to "
            f"{FORMAT}. Upgrade omni, or give another --job-dir."
        )


def _refusal(folder: Path, fault: str) -> OmniError:
    return OmniError(f"The job store {folder} {fault}. Move it away, or give another --job-dir.")
