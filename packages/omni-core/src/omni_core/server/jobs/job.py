"""Describes one video job, and how it is shown to a client."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from omni_core.server.errors import ApiError

VideoObject = dict[str, Any]
"""OpenAI's video object."""

UNFINISHED = ("queued", "in_progress")

DAMAGED = {
    "code": "job_damaged",
    "message": "This job is damaged in the job store. Check its disk, and ask again.",
}
STORAGE_FULL = {
    "code": "storage_full",
    "message": "The job store's disk had no room. Delete some videos, or free it, and ask again.",
}
_MODEL_UNKNOWN = {
    "code": "model_unknown",
    "message": "This job was stored without its model, which may be another project's. It waits "
    "until the right server is started with --adopt-job and its id.",
}


class JobOrder(NamedTuple):
    """An Order holds what a job needs in order to run."""

    video: VideoObject
    options: dict[str, Any]
    inputs: dict[str, bytes]


class JobOwner(NamedTuple):
    """An Owner identifies the model that a job belongs to."""

    models: str
    """The real model of each stage that it passes through, as a JSON list."""
    stage_id: int
    """The last of those stages. It tells apart two copies of one model in a deploy file."""


def new_job_id(created_ns: int) -> str:
    """Returns an id that starts with the job's creation time, so that ids sort by age."""
    return f"video_{created_ns:016x}{secrets.token_hex(8)}"


def created_ns_of(job_id: str) -> int:
    """Returns the creation time in a job's id, in nanoseconds since the epoch."""
    return int(job_id.removeprefix("video_")[:16], 16)


def failure(error: Mapping[str, str]) -> ApiError:
    """Returns the exception to raise so that a job fails with this error."""
    return ApiError(error["message"], 500, error["code"])


def video_object(
    job_id: str,
    status: str,
    expires_at: object,
    record: Mapping[str, Any],
    *,
    awaits_adoption: bool,
) -> VideoObject:
    """Returns a job as a client sees it, with every field even if its row or record is damaged."""
    video: VideoObject = {
        "id": job_id,
        "object": "video",
        "status": status if status in (*UNFINISHED, "completed") else "failed",
        "progress": 100 if status == "completed" else 0,
        "created_at": created_ns_of(job_id) // 10**9,
        "completed_at": None,
        "expires_at": int(expires_at) if isinstance(expires_at, float) else None,
        "error": None,
        "model": "",
        "prompt": None,
        "size": "",
        "seconds": "",
    }
    # The outcome is written just before the status, so a kill can leave one on an unfinished job.
    sections = ("video",) if status in UNFINISHED else ("video", "outcome")
    for section in sections:
        if isinstance(record.get(section), dict):
            video |= record[section]
    if video["status"] == "failed" and not video["error"]:
        video["error"] = DAMAGED
    if awaits_adoption and status in UNFINISHED:
        video["notices"] = [_MODEL_UNKNOWN]
    return video
