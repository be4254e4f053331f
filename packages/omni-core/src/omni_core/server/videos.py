"""Serves videos, as stored jobs or within one request."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse
from PIL import Image
from pydantic import Field
from starlette.types import Message, Receive, Scope, Send

from omni_core.api import Notice
from omni_core.media.images import contact_sheet, encode_image
from omni_core.media.video import read_frames
from omni_core.options.diffusion import DiffusionOptions
from omni_core.options.http import MAX_SERVED_NAME
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.bodies import MAX_EXTRAS, HarmlessValues, option_field
from omni_core.server.cache_salt import cache_salt_option
from omni_core.server.client_options import vet_options
from omni_core.server.clips import check_videos, picture_or_video
from omni_core.server.diffusion_bodies import DiffusionBody, MediaField
from omni_core.server.errors import ApiError
from omni_core.server.forms import openapi_body, read_body
from omni_core.server.job_uploads import INPUT_UPLOAD, take_uploads
from omni_core.server.jobs.files import JOB_ID_PATTERN, VIDEO
from omni_core.server.jobs.job import JobOrder, VideoObject
from omni_core.server.jobs.runner import JobRunner
from omni_core.server.jobs.store import JobStore
from omni_core.server.jobs.stores import run_on_store
from omni_core.server.notices import notices_header
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Served, Service, needs
from omni_core.server.sizes import (
    check_pixels,
    check_video_pixels,
    default_dimensions,
    with_missing_side,
)

_SHEET_FRAMES = 16
_SHEET_CELL = 256
_THUMBNAIL_SIDE = 1024
_PREVIEW_QUALITY = 90


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    jobs = app.state.jobs
    if jobs is None:
        yield
        return
    work = asyncio.create_task(jobs.work())
    try:
        yield
    finally:
        work.cancel()
        await asyncio.wait([work])
        jobs.stores.close()


def open_jobs(service: Service) -> JobRunner | None:
    """Opens the job store of a server that makes video, and returns the runner of its jobs.

    Call it before the app starts, so that a refused store ends the command with its own message.
    """
    return JobRunner(service) if "videos" in service.routes else None


async def _jobs(request: Request) -> JobRunner:
    jobs: JobRunner = request.app.state.jobs
    return jobs


Jobs = Annotated[JobRunner, Depends(_jobs)]
router = APIRouter(dependencies=[needs("videos")], lifespan=_lifespan)


class VideoBody(DiffusionBody):
    """A VideoBody asks for one video, and may have a picture or a video to start from."""

    harmless_values: ClassVar[HarmlessValues] = {"n": (1,)}

    seconds: Annotated[float, Field(gt=0, le=10**6, strict=False)] | None = None
    num_frames: int | None = option_field(DiffusionOptions, "num_frames")
    fps: float | None = option_field(DiffusionOptions, "fps")
    input_reference: MediaField = None
    extra_params: dict[str, Any] | None = Field(None, max_length=MAX_EXTRAS)

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.fps is not None and self.fps.is_integer():  # Some pipelines take only an `int`.
            options["fps"] = int(self.fps)
        for name, value in (self.extra_params or {}).items():
            is_allowed = name != INPUT_UPLOAD and len(name) <= MAX_SERVED_NAME
            if not is_allowed or options.setdefault(name, value) != value:
                raise ApiError(
                    f"`extra_params` cannot have `{name:.300}` here. Give it once, as a field.",
                    param="extra_params",
                )
        # Some pipelines call it `frame_rate`, but `seconds` and the frame limit go by `fps`.
        frame_rate = options.pop("frame_rate", None)
        if frame_rate is not None and options.setdefault("fps", frame_rate) != frame_rate:
            raise ApiError("`fps` and `frame_rate` disagree. Give only one.", param="frame_rate")
        return options


@router.post("/v1/videos", openapi_extra=openapi_body(VideoBody))
async def create_video(service: Served, jobs: Jobs, request: Request) -> JsonResponse:
    """Checks a request for a video, stores it, and answers with its queued job."""
    body = await read_body(service, request, VideoBody)
    route = service.route("videos", body.model)
    await run_on_store(jobs.stores.check_room, route)  # Before any picture is decoded.
    stream, options = await _prepare(service, body)
    dimensions = default_dimensions(route) | options
    # An input decides what the request leaves out, which is filled in when the job ends.
    has_video = any(isinstance(value, bytes) for value in options.values())
    usual_seconds = 0 if has_video else dimensions.get("num_frames", 0) / dimensions["fps"]
    seconds = body.seconds or usual_seconds
    sides = options if has_video or INPUT_UPLOAD in options else dimensions
    has_size = "width" in sides and "height" in sides
    video = {
        "model": body.model or service.model(None, "videos").name,
        "created_at": int(time.time()),
        "prompt": body.prompt,
        "seed": stream.seed,
        "size": f"{sides['width']}x{sides['height']}" if has_size else "",
        "seconds": f"{seconds:g}" if seconds else "",
    }
    if body.provenance:
        video["provenance"] = body.provenance

    def add_job() -> VideoObject:
        # The options are stored as JSON, and their media as files beside it.
        files = take_uploads(options)
        if not _is_json(options):
            raise ApiError("A stored job cannot hold these uploads. Use /v1/videos/sync.")
        return jobs.stores.add(JobOrder(video, options, files), route)

    accepted = await run_on_store(add_job)
    jobs.wake.set()
    return JsonResponse(accepted)


def _is_json(options: Mapping[str, Any]) -> bool:
    try:
        json.dumps(options)
    except TypeError:
        return False
    return True


@router.post("/v1/videos/sync", openapi_extra=openapi_body(VideoBody), response_class=Response)
async def create_video_now(service: Served, jobs: Jobs, request: Request) -> Response:
    """Makes a video, answers with its MP4, and keeps nothing."""
    body = await read_body(service, request, VideoBody)
    stream, _ = await _prepare(service, body)
    result = await stream.result()

    def content() -> bytes:
        with jobs.encoded(result, jobs.stores.main, body.provenance) as (path, _):
            return path.read_bytes()

    headers = {"X-Seed": str(stream.seed), **notices_header(result.notices)}
    return Response(await run_on_store(content), headers=headers, media_type="video/mp4")


@router.get("/v1/videos")
async def list_videos(
    jobs: Jobs,
    after: Annotated[str | None, Query(pattern=f"^{JOB_ID_PATTERN}$")] = None,
    limit: Annotated[int, Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> JsonResponse:
    """Lists one page of the stored jobs."""
    videos = await run_on_store(jobs.stores.page, after, limit + 1, order == "desc")
    data = [jobs.with_progress(video) for video in videos[:limit]]
    page = {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(videos) > limit,
    }
    return await asyncio.to_thread(JsonResponse, page)


@router.get("/v1/videos/{video_id}")
async def retrieve_video(jobs: Jobs, video_id: str) -> JsonResponse:
    """Shows a job's status and progress."""
    _, video = await _find_job(jobs, video_id)
    return JsonResponse(video)


@router.delete("/v1/videos/{video_id}")
async def delete_video(jobs: Jobs, video_id: str) -> JsonResponse:
    """Deletes a job and its files, and cancels it if it is running."""
    store, _ = await _find_job(jobs, video_id)
    await asyncio.shield(jobs.delete(store, video_id))  # It ends even if the client leaves.
    return JsonResponse({"id": video_id, "object": "video.deleted", "deleted": True})


@router.get("/v1/videos/{video_id}/content", response_class=Response)
async def download_video(
    jobs: Jobs, video_id: str, variant: Literal["video", "thumbnail", "spritesheet"] = "video"
) -> Response:
    """Sends a completed job's MP4, or a picture of it."""
    store, video = await _find_job(jobs, video_id)
    path = store.files.path(video_id, VIDEO)
    if video["status"] == "failed":
        raise ApiError(f"This video failed: {video['error']['message']}", code="video_failed")
    if video["status"] != "completed":
        message = f"This video is {video['status']}. Ask again when it is completed."
        raise ApiError(message, code="video_not_ready")

    def answer() -> Response:
        if variant == "video":
            return _Download(store, video)
        if variant == "thumbnail":
            image = read_frames(path, 1, _THUMBNAIL_SIDE)[0]
            format = "webp"
        else:
            image = contact_sheet(read_frames(path, _SHEET_FRAMES, _SHEET_CELL))
            format = "jpeg"
        return Response(encode_image(image, format, _PREVIEW_QUALITY), media_type=f"image/{format}")

    try:
        return await asyncio.to_thread(answer)
    except FileNotFoundError:
        raise _removed() from None


class _Download(FileResponse):
    """Sends a job's video, and tells its store if one answer has carried all of it."""

    def __init__(self, store: JobStore, video: VideoObject) -> None:
        self._store = store
        self._job_id = video["id"]
        path = store.files.path(self._job_id, VIDEO)
        stat = path.stat()
        self._size = stat.st_size
        headers = notices_header(Notice(**notice) for notice in video.get("notices", ()))
        super().__init__(path, headers=headers, media_type="video/mp4", stat_result=stat)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent = 0

        async def send_and_count(message: Message) -> None:
            nonlocal sent
            await send(message)
            sent += len(message.get("body", b""))

        try:
            await super().__call__(scope, receive, send_and_count)
        except (FileNotFoundError, RuntimeError):
            if await asyncio.to_thread(Path(self.path).exists):
                raise
            raise _removed() from None  # It was deleted, or expired, a moment ago.
        if sent == self._size:
            with suppress(ApiError):  # The client has its video, which is only kept for longer.
                await run_on_store(self._store.record_download, self._job_id)


def _removed() -> ApiError:
    return ApiError("This video's file has been removed. Create it again.", 404, "video_not_found")


async def _find_job(jobs: JobRunner, video_id: str) -> tuple[JobStore, VideoObject]:
    job = await run_on_store(jobs.stores.find, video_id)
    if job is None:
        message = f"There is no video {video_id!r:.100}. It may have expired, or been deleted."
        raise ApiError(message, 404, "video_not_found", "video_id")
    store, video = job
    return store, jobs.with_progress(video)


async def _prepare(service: Service, body: VideoBody) -> tuple[AsyncRequestStream, dict[str, Any]]:
    """Checks a request, and returns it with its options, among which is any input."""
    route = service.route("videos", body.model)
    options = await vet_options(service, route, body.options())
    options |= cache_salt_option(route, body)
    source = None
    if body.input_reference is not None:
        source = await picture_or_video(service, route, body.input_reference, INPUT_UPLOAD)
    videos = {name: value for name, value in options.items() if isinstance(value, bytes)}
    if isinstance(source, bytes):
        videos = {INPUT_UPLOAD: source} | videos
    if body.seconds is not None:
        if videos and "fps" not in options:  # The result has the rate of its input.
            rates = await check_videos(service, route, videos, options)
            options |= {"fps": rates[0]} if rates else {}
        frames = _frames_for(body.seconds, options, route)
        service.check_limit("max_frames", frames, "seconds")
        if options.setdefault("num_frames", frames) != frames:
            message = f"`seconds` comes to {frames} frames, unlike `num_frames`. Give only one."
            raise ApiError(message, param="seconds")
    await check_videos(service, route, videos, options)
    sized = with_missing_side(options, source if isinstance(source, Image.Image) else None)
    check_pixels(service, sized, default_dimensions(route))
    check_video_pixels(service, route, sized)
    stream = await service.prepare(
        route, body.prompt, input=source, seed=body.seed, options=options
    )
    return stream, options | ({INPUT_UPLOAD: source} if source else {})


def _frames_for(seconds: float, options: Mapping[str, Any], route: Route) -> int:
    """Returns the nearest number of frames that the model can make, which is step * n + offset."""
    step: int = route[-1].info.effective.get("frame_step", 1)
    offset: int = route[-1].info.effective.get("frame_offset", 1)
    frames: float = seconds * (default_dimensions(route) | dict(options))["fps"]
    return max(round((frames - offset) / step), 0) * step + offset
