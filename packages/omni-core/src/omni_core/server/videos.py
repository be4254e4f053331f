"""Videos: as jobs, or in one request."""

import asyncio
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
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.bodies import MAX_EXTRAS, MAX_NAME, Count
from omni_core.server.cache_salt import cache_salt_option
from omni_core.server.diffusion_bodies import DiffusionBody, Media, documented, read_body
from omni_core.server.diffusion_options import (
    check_pixels,
    defaults_of,
    diffusion_options,
    given_picture,
    with_missing_side,
)
from omni_core.server.errors import ApiError
from omni_core.server.jobs.files import ID, VIDEO
from omni_core.server.jobs.job import Order, VideoObject
from omni_core.server.jobs.runner import INPUT, REFERENCE, Runner
from omni_core.server.jobs.store import Store
from omni_core.server.jobs.stores import stored
from omni_core.server.notices import notices_header
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Served, Service, needs

_SHEET_FRAMES = 16
_SHEET_CELL = 256
_THUMBNAIL_SIDE = 1024


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    if (jobs := app.state.jobs) is None:
        yield
        return
    work = asyncio.create_task(jobs.work())
    try:
        yield
    finally:
        work.cancel()
        await asyncio.wait([work])
        jobs.stores.close()


def open_jobs(service: Service) -> Runner | None:
    """Before the app starts, so that a refused store ends the command with its own message."""
    return Runner(service) if "videos" in service.routes else None


async def _jobs(request: Request) -> Runner:
    jobs: Runner = request.app.state.jobs
    return jobs


Jobs = Annotated[Runner, Depends(_jobs)]
router = APIRouter(dependencies=[needs("videos")], lifespan=_lifespan)


class VideoBody(DiffusionBody):
    idle: ClassVar[Mapping[str, tuple[object, ...] | None]] = {"n": (1,)}

    seconds: Annotated[float, Field(gt=0, le=10**6, strict=False)] | None = None
    num_frames: Count | None = None
    fps: int | float | None = None
    input_reference: Media = None
    extra_params: dict[str, Any] | None = Field(None, max_length=MAX_EXTRAS)


@router.post("/v1/videos", openapi_extra=documented(VideoBody))
async def create_video(service: Served, jobs: Jobs, request: Request) -> JsonResponse:
    body = await read_body(service, request, VideoBody)
    route = service.route("videos", body.model)
    await stored(jobs.stores.check_room, route)  # Before any picture is decoded.
    flight, options = await _checked(service, body)
    known = defaults_of(route) | options
    seconds = body.seconds or known.get("num_frames", 0) / known["fps"]
    # A first frame decides the sides that the request leaves out.
    sides = options if INPUT in options else known
    video = {
        "model": body.model or service.name,
        "created_at": int(time.time()),
        "prompt": body.prompt,
        "seed": flight.seed,
        "size": "{width}x{height}".format_map(sides) if {"width", "height"} <= {*sides} else "",
        "seconds": f"{seconds:g}" if seconds else "",
    }

    def add() -> VideoObject:
        names = [name for name, value in options.items() if isinstance(value, Image.Image)]
        inputs = {name: _as_png(options.pop(name)) for name in names}
        inputs |= {f"{REFERENCE}{i:02}": x for i, x in enumerate(options.pop("references", ()))}
        return jobs.stores.add(Order(video, options, inputs), route)

    accepted = await stored(add)
    jobs.wake.set()
    return JsonResponse(accepted)


def _as_png(image: Image.Image) -> bytes:
    """It keeps its transparency, which has a meaning in a mask."""
    return encode_image(image.convert("RGBA" if image.has_transparency_data else "RGB"))


@router.post("/v1/videos/sync", openapi_extra=documented(VideoBody), response_class=Response)
async def create_video_now(service: Served, jobs: Jobs, request: Request) -> Response:
    """Answers with the MP4, and keeps nothing."""
    flight, _ = await _checked(service, await read_body(service, request, VideoBody))
    result = await flight.result()

    def content() -> bytes:
        with jobs.encoded(result, jobs.stores.main) as (path, _):
            return path.read_bytes()

    headers = {"X-Seed": str(flight.seed), **notices_header(result.notices)}
    return Response(await stored(content), headers=headers, media_type="video/mp4")


@router.get("/v1/videos")
async def list_videos(
    jobs: Jobs,
    after: Annotated[str | None, Query(pattern=f"^{ID}$")] = None,
    limit: Annotated[int, Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> JsonResponse:
    found = await stored(jobs.stores.page, after, limit + 1, order == "desc")
    data = [jobs.with_progress(video) for video in found[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"data": data, "first_id": first, "last_id": last, "has_more": len(found) > limit}
    return await asyncio.to_thread(JsonResponse, {"object": "list", **page})


@router.get("/v1/videos/{video_id}")
async def retrieve_video(jobs: Jobs, video_id: str) -> JsonResponse:
    _, video = await _found(jobs, video_id)
    return JsonResponse(video)


@router.delete("/v1/videos/{video_id}")
async def delete_video(jobs: Jobs, video_id: str) -> JsonResponse:
    """Cancels it too."""
    store, _ = await _found(jobs, video_id)
    await asyncio.shield(jobs.delete(store, video_id))  # It ends even if the client leaves.
    return JsonResponse({"id": video_id, "object": "video.deleted", "deleted": True})


@router.get("/v1/videos/{video_id}/content", response_class=Response)
async def download_video(
    jobs: Jobs, video_id: str, variant: Literal["video", "thumbnail", "spritesheet"] = "video"
) -> Response:
    store, video = await _found(jobs, video_id)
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
            image, format = read_frames(path, 1, _THUMBNAIL_SIDE)[0], "webp"
        else:
            image, format = contact_sheet(read_frames(path, _SHEET_FRAMES, _SHEET_CELL)), "jpeg"
        return Response(encode_image(image, format, 90), media_type=f"image/{format}")

    try:
        return await asyncio.to_thread(answer)
    except FileNotFoundError:
        raise _removed() from None


class _Download(FileResponse):
    """Sends a job's video, and tells its store if one answer has carried all of it."""

    def __init__(self, store: Store, video: VideoObject) -> None:
        self._store, self._job_id = store, video["id"]
        path = store.files.path(self._job_id, VIDEO)
        stat = path.stat()
        self._size = stat.st_size
        headers = notices_header(Notice(**notice) for notice in video.get("notices", ()))
        super().__init__(path, headers=headers, media_type="video/mp4", stat_result=stat)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent = 0

        async def counting(message: Message) -> None:
            nonlocal sent
            await send(message)
            sent += len(message.get("body", b""))

        try:
            await super().__call__(scope, receive, counting)
        except (FileNotFoundError, RuntimeError):
            if await asyncio.to_thread(Path(self.path).exists):
                raise
            raise _removed() from None  # It was deleted, or expired, a moment ago.
        if sent == self._size:
            with suppress(ApiError):  # The client has its video, which is only kept for longer.
                await stored(self._store.record_download, self._job_id)


def _removed() -> ApiError:
    return ApiError("This video's file has been removed. Create it again.", 404, "video_not_found")


async def _found(jobs: Runner, video_id: str) -> tuple[Store, VideoObject]:
    if (found := await stored(jobs.stores.find, video_id)) is None:
        message = f"There is no video {video_id!r:.100}. It may have expired, or been deleted."
        raise ApiError(message, 404, "video_not_found", "video_id")
    store, video = found
    return store, jobs.with_progress(video)


async def _checked(service: Service, body: VideoBody) -> tuple[AsyncRequestStream, dict[str, Any]]:
    """Also gives the options, with the input among them."""
    route, given = service.route("videos", body.model), body.options("num_frames", "fps")
    for name, value in (body.extra_params or {}).items():
        if name == INPUT or len(name) > MAX_NAME or given.setdefault(name, value) != value:
            message = f"`extra_params` cannot have `{name:.300}` here. Give it once, as a field."
            raise ApiError(message, param="extra_params")
    # Some pipelines' name for `fps`, from which `seconds` and the frame limit are worked out.
    if (rate := given.pop("frame_rate", None)) is not None and given.setdefault(
        "fps", rate
    ) != rate:
        raise ApiError("`fps` and `frame_rate` disagree. Give only one.", param="frame_rate")
    options = await diffusion_options(service, route, given)
    options |= cache_salt_option(route, body)
    if body.seconds is not None:
        frames = _frames_for(body.seconds, options, route)
        service.check_limit("max_frames", frames, "seconds")
        if options.setdefault("num_frames", frames) != frames:
            message = f"`seconds` comes to {frames} frames, unlike `num_frames`. Give only one."
            raise ApiError(message, param="seconds")
    picture = None
    if body.input_reference is not None:
        picture = await given_picture(service, body.input_reference, INPUT)
    sized = with_missing_side(options, picture)
    check_pixels(service, sized, defaults_of(route))
    _check_volume(service, sized, route)
    flight = await service.prepare(
        route, body.prompt, input=picture, seed=body.seed, options=options
    )
    return flight, options | ({INPUT: picture} if picture else {})


def _check_volume(service: Service, options: Mapping[str, Any], route: Route) -> None:
    """A size and a length that are each allowed can still fill the memory together."""
    if not options.keys() & {"width", "height", "num_frames"}:
        return
    known = defaults_of(route) | dict(options)
    width, height = known.get("width"), known.get("height")
    pixels = (width or height or 1) * (height or width or 1) * (known.get("num_frames") or 1)
    if pixels > (most := service.settings.max_video_pixels):
        raise ApiError(
            f"This video comes to {pixels} pixels, over this server's --max-video-pixels of "
            f"{most}. Ask for a smaller size or fewer frames.",
            code="limit_exceeded",
            param="size",
        )


def _frames_for(seconds: float, options: Mapping[str, Any], route: Route) -> int:
    """The nearest number that the model can make: its first few, and then whole steps."""
    step: int = route[-1].info.effective.get("frame_step", 1)
    first: int = route[-1].info.effective.get("frame_offset", 1)
    frames: float = seconds * (defaults_of(route) | dict(options))["fps"]
    return max(round((frames - first) / step), 0) * step + first
