"""What is known about one video job, and how a client is shown it."""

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


class Order(NamedTuple):
    """What a job needs in order to run."""

    video: VideoObject
    options: dict[str, Any]
    inputs: dict[str, bytes]


class Owner(NamedTuple):
    """The model that a job belongs to."""

    models: str
    """The real model of each stage that it passes through, as a JSON list."""
    stage_id: int
    """The last of those stages. It tells apart two copies of one model in a deploy file."""


def failure(error: Mapping[str, str]) -> ApiError:
    """What to raise so that a job fails with this error."""
    return ApiError(error["message"], 500, error["code"])


def video_object(
    job_id: str, status: str, expires_at: object, record: Mapping[str, Any], *, is_held: bool
) -> VideoObject:
    """It has every field, whatever damage has been done to the job's row or its record."""
    video: VideoObject = {
        "id": job_id,
        "object": "video",
        "status": status if status in (*UNFINISHED, "completed") else "failed",
        "progress": 100 if status == "completed" else 0,
        "created_at": int(job_id[6:22], 16) // 10**9,
        "completed_at": None,
        "expires_at": int(expires_at) if isinstance(expires_at, float) else None,
        "error": None,
        "model": "",
        "prompt": None,
        "size": "",
        "seconds": "",
    }
    # The outcome is written just before the status, so a kill can leave one on an unfinished job.
    for part in ("video",) if status in UNFINISHED else ("video", "outcome"):
        if isinstance(record.get(part), dict):
            video |= record[part]
    if video["status"] == "failed" and not video["error"]:
        video["error"] = DAMAGED
    if is_held and status in UNFINISHED:
        video["notices"] = [_MODEL_UNKNOWN]
    return video
