"""Reads a job store of format 1, which kept prompts and uploads in its database."""

import json
import os
import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from omni_core.server.jobs.files import (
    JOB_ID_PATTERN,
    RECORD,
    SUFFIXES,
    JobFiles,
    json_object,
    sync,
)

_SYNCS_AT_ONCE = 64
"""A file system commits the syncs that wait together in one go."""


def copy_format_1(old: sqlite3.Connection, new: sqlite3.Connection, files: JobFiles) -> None:
    """Gives each job its files and its new row. A damaged job is copied too, and fails alone.

    Format 1 did not record a job's real model, so `models` is left empty. ownership.py fills it in
    where the model can be told.
    """
    record_paths = []
    now = time.time()
    new.execute("BEGIN")
    rows = old.execute("SELECT id, status, attempts, expires_at, video, options FROM jobs")
    for job_id, status, attempts, expires_at, video, options in rows:
        if not re.fullmatch(JOB_ID_PATTERN, str(job_id)):
            continue  # No client can name it.
        if status == "completed":
            expires_at = None  # Format 1 recorded no downloads, so nobody may have fetched it yet.
        has_expired = isinstance(expires_at, float) and expires_at <= now
        # An expired job needs only its row, by which it is deleted and logged as any other is.
        if not has_expired:
            query = "SELECT CAST(name AS TEXT), CAST(png AS BLOB) FROM inputs WHERE job = ?"
            inputs = dict(old.execute(query, (job_id,)))
            files.write_inputs(job_id, inputs)
            record = {
                "video": json_object(video),
                "options": json_object(options),
                "inputs": [*inputs],
            }
            # It is written in place, since nothing reads it until the whole migration is on disk.
            record_path = files.path(job_id, RECORD)
            record_paths.append(record_path)
            with open(record_path, "w", opener=partial(os.open, mode=0o600)) as file:
                file.write(json.dumps(record))
        new.execute(
            "INSERT INTO jobs (id, status, attempts, expires_at, bytes) VALUES (?, ?, ?, ?, ?)",
            (job_id, status, attempts, expires_at, files.size(job_id, *SUFFIXES)),
        )
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
        list(threads.map(sync, record_paths))
    sync(files.folder)
    new.execute("COMMIT")
