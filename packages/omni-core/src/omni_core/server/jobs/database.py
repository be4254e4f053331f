"""Opens a job store's database, or refuses it and leaves it untouched."""

import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

from omni_core.api import OmniError
from omni_core.server.jobs.files import INPUTS, RECORD, JobFiles, sync
from omni_core.server.jobs.migration import copy_format_1

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"omni")
DATABASE_NAME = "jobs.sqlite"

# The layout of SQLite's file header.
_HEADER_SIZE = 100
_USER_VERSION_BYTES = slice(60, 64)
_APPLICATION_ID_BYTES = slice(68, 72)

# The database holds nothing that a client wrote. SQLite leaves copies of deleted rows in its
# journal and in the gaps of its pages, whereas a job's own files go when they are removed.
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
  downloaded INTEGER NOT NULL DEFAULT 0,
  bytes INTEGER NOT NULL,
  models TEXT,
  stage_id INTEGER
);
CREATE INDEX jobs_by_status ON jobs (status, id);
CREATE INDEX jobs_by_expiry ON jobs (expires_at);
CREATE TABLE shared_stores (name TEXT PRIMARY KEY);
COMMIT;
"""
# A journal that keeps its space lets a job be deleted on a full disk.
_SETTINGS = """
PRAGMA journal_mode = PERSIST;
PRAGMA journal_size_limit = 4194304;
PRAGMA synchronous = FULL;
PRAGMA temp_store = MEMORY;
"""
_COLUMN_CHECK = (
    "SELECT id, status, attempts, expires_at, downloaded, bytes, models, stage_id, name "
    "FROM jobs, shared_stores LIMIT 0"
)


def open_database(files: JobFiles) -> sqlite3.Connection:
    """Opens the database, after creating or migrating it. The caller holds the folder's lock."""
    folder = files.folder
    path = folder / DATABASE_NAME
    if path.exists() and path.stat().st_size:
        _check_header(path)
    elif any(files.job_paths()):
        raise _refusal(folder, f"has videos but has lost its {DATABASE_NAME}")
    try:
        with closing(_connect(path)) as database:
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise _refusal(folder, "is damaged")
            # Asked only now, since SQLite may just have undone a creation that was cut short.
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                database.executescript(_SCHEMA)
        if version == 1:
            _migrate(path, files)
        with ExitStack() as on_failure:
            database = on_failure.enter_context(closing(_connect(path)))
            database.execute(_COLUMN_CHECK)  # It raises if a table or a column is missing.
            database.executescript(_SETTINGS)
            on_failure.pop_all()
    except sqlite3.DatabaseError as error:
        raise _refusal(folder, f"cannot be used ({error})") from None
    return database


def _connect(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.touch(0o600)
    database = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
    # By default, one damaged value would fail every query that reads its row.
    database.text_factory = lambda text: text.decode(errors="replace")
    return database


def _migrate(path: Path, files: JobFiles) -> None:
    """Builds the new database beside the old one, so that a kill leaves one of them whole."""
    files.remove_scratch()  # What a kill left may take the room that is needed.
    with ExitStack() as cleanup:
        try:
            new_path = cleanup.enter_context(files.scratch(".tmp"))
            with closing(_connect(path)) as old, closing(_connect(new_path)) as new:
                new.execute("PRAGMA journal_mode = OFF")
                new.executescript(_SCHEMA)
                copy_format_1(old, new, files)
            sync(new_path)
        except (OSError, sqlite3.Error) as error:
            for file in files.job_paths():
                if file.suffix in (RECORD, INPUTS):  # Format 1 has neither.
                    file.unlink()
            raise OmniError(
                f"The job store {files.folder} could not be brought to format {FORMAT} ({error}), "
                "and is as it was. That needs room for a second copy of its prompts and uploads. "
                "Check its disk, and start again."
            ) from None
        # The old journal holds the prompts of deleted jobs.
        path.with_name(f"{DATABASE_NAME}-journal").unlink(missing_ok=True)
        new_path.replace(path)
        sync(files.folder)


def _check_header(path: Path) -> None:
    """Refuses a file that is not omni's database, or has a newer format.

    This reads the header without SQLite, which may write to a database in order to read it.
    """
    with path.open("rb") as file:
        header = file.read(_HEADER_SIZE)
    version = int.from_bytes(header[_USER_VERSION_BYTES])
    application_id = int.from_bytes(header[_APPLICATION_ID_BYTES])
    is_sqlite = header.startswith(b"SQLite format 3\0")
    if not is_sqlite or application_id != APPLICATION_ID or not version:
        fault = f"has a {DATABASE_NAME} that is damaged, or is another program's"
        raise _refusal(path.parent, fault)
    if version > FORMAT:
        raise OmniError(
            f"The job store {path.parent} has format {version}, and this omni reads up to "
            f"{FORMAT}. Upgrade omni, or give another --job-dir."
        )


def _refusal(folder: Path, fault: str) -> OmniError:
    return OmniError(f"The job store {folder} {fault}. Move it away, or give another --job-dir.")
