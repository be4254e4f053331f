"""Reads a job store of format 1, which kept prompts and uploads in its database."""

import re
import sqlite3

from omni_core.server.jobs.files import ID, RECORD, SUFFIXES, JobFiles, json_object, sync


def copy_format_1(old: sqlite3.Connection, new: sqlite3.Connection, files: JobFiles) -> None:
    """Gives each job its files and its new row. A damaged job is copied too, and fails alone.

    Format 1 did not record a job's real model, so `models` is left empty. ownership.py fills it in
    where the model can be told.
    """
    copied = []
    new.execute("BEGIN")
    rows = old.execute("SELECT id, status, attempts, expires_at, video, options FROM jobs")
    for job_id, status, attempts, expires_at, video, options in rows:
        if not re.fullmatch(ID, str(job_id)):
            continue  # No client can name it.
        query = "SELECT CAST(name AS TEXT), CAST(png AS BLOB) FROM inputs WHERE job = ?"
        inputs = dict(old.execute(query, (job_id,)))
        record = {"video": json_object(video), "options": json_object(options), "inputs": [*inputs]}
        files.write_inputs(job_id, inputs)
        files.write_record(job_id, record, synced=False)
        if status == "completed":
            expires_at = None  # Downloads were not recorded, so it may never have had one.
        new.execute(
            "INSERT INTO jobs (id, status, attempts, expires_at, bytes) VALUES (?, ?, ?, ?, ?)",
            (job_id, status, attempts, expires_at, files.size(job_id, *SUFFIXES)),
        )
        copied.append(job_id)
    for job_id in copied:  # Syncing thousands of files is much quicker once all are written.
        sync(files.path(job_id, RECORD))
    sync(files.folder)
    new.execute("COMMIT")
