"""Reads and writes each job's files, which hold everything that a client sent or is sent."""

import json
import os
import re
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

JOB_ID_PATTERN = r"video_[0-9a-f]{32}"

RECORD = ".json"
"""The prompt and the options, and once the job has ended, its outcome."""
INPUTS = ".zip"
"""The uploads, until the job ends."""
VIDEO = ".mp4"
FAILURE_MARK = ".failed"
"""An empty file, which says that the job failed when the disk had no room to say more."""
SUFFIXES = (RECORD, INPUTS, VIDEO, FAILURE_MARK)

_SCRATCH = re.compile(r"partial_[0-9a-f]{32}\.(mp4|tmp)")


class JobFiles:
    """JobFiles manages the files in one store's folder. Each is named by a job id and a suffix."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, job_id: str, suffix: str) -> Path:
        """Returns where one of a job's files is, whether or not it exists."""
        return self.folder / f"{job_id}{suffix}"

    def job_paths(self) -> Iterator[Path]:
        """Yields every job's files. The stem of each is its job's id."""
        for path in self.folder.iterdir():
            if path.suffix in SUFFIXES and re.fullmatch(JOB_ID_PATTERN, path.stem):
                yield path

    def size(self, job_id: str, *suffixes: str) -> int:
        """Returns the total bytes in those of these files that exist."""
        paths = (self.path(job_id, suffix) for suffix in suffixes)
        return sum(path.stat().st_size for path in paths if path.exists())

    def remove(self, job_id: str, *suffixes: str) -> None:
        """Deletes those of these files that exist."""
        for suffix in suffixes:
            self.path(job_id, suffix).unlink(missing_ok=True)

    @contextmanager
    def scratch(self, suffix: str) -> Iterator[Path]:
        """Yields a private file to write into, and removes it unless it has been renamed."""
        path = self.folder / f"partial_{secrets.token_hex(16)}{suffix}"
        try:
            path.touch(0o600)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def remove_scratch(self) -> None:
        """Deletes the scratch files that a killed server left behind."""
        for path in self.folder.iterdir():
            if _SCRATCH.fullmatch(path.name):
                path.unlink()

    def read_record(self, job_id: str) -> dict[str, Any]:
        """Returns a job's record, which is empty if its file is missing or damaged."""
        try:
            return json_object(self.path(job_id, RECORD).read_bytes()) or {}
        except FileNotFoundError:
            return {}

    def write_record(self, job_id: str, record: Mapping[str, Any]) -> None:
        """Replaces a job's record in one step. The caller syncs the folder."""
        with self.scratch(".tmp") as path:
            path.write_text(json.dumps(record), encoding="ascii")
            sync(path)
            path.replace(self.path(job_id, RECORD))

    def read_inputs(self, job_id: str, names: list[str]) -> dict[str, bytes]:
        """Returns the named uploads of a job."""
        if not names:
            return {}
        with zipfile.ZipFile(self.path(job_id, INPUTS)) as archive:
            return {name: archive.read(name) for name in names}

    def write_inputs(self, job_id: str, inputs: Mapping[str, bytes]) -> None:
        """Stores a job's uploads, if it has any, in one step. The caller syncs the folder."""
        if not inputs:
            return
        with self.scratch(".tmp") as path:
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in inputs.items():
                    archive.writestr(name, content)
            sync(path)
            path.replace(self.path(job_id, INPUTS))


def json_object(text: Any) -> dict[str, Any] | None:
    """Parses a JSON object, and returns None for anything else."""
    try:
        value = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
