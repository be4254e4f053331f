"""Receives the videos that a client sends, and holds them to the limits by their headers."""

import asyncio
from collections.abc import Mapping
from typing import Any

from PIL import Image

from omni_core.api import InputError, Video
from omni_core.media.clips import is_animation, is_clip, open_clip
from omni_core.server import inputs
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError
from omni_core.server.service import Service
from omni_core.server.sizes import check_pixels, default_dimensions, with_missing_side


async def picture_or_video(
    service: Service, route: Route, value: object, param: str
) -> Image.Image | bytes:
    """Returns a field's picture decoded, or its video as bytes, which `check_videos` must see."""
    data = await inputs.media_bytes(service, inputs.source_of(value, param), param)
    takes_video = Video in route[0].info.takes

    def moves() -> bool:
        try:
            return is_clip(data) or (takes_video and is_animation(data))
        except InputError:  # It is a picture with too many pixels, which is refused below.
            return False

    if await asyncio.to_thread(moves):
        return data
    try:
        return await inputs.picture_field(service, data, param)
    except ApiError as error:
        if not takes_video or error.code:
            raise
        message = f"`{param}` is damaged, or neither a picture nor a video. Send a PNG or an MP4."
        raise ApiError(message, param=param) from error


async def check_videos(
    service: Service, route: Route, videos: Mapping[str, bytes], options: Mapping[str, Any]
) -> list[float]:
    """Holds each video, and the result that may follow it, to the server's limits.

    Returns the frame rates of those that have one.
    """
    rates = []
    for param, data in videos.items():
        try:
            rate = await asyncio.to_thread(_check_video, service, route, data, param, options)
        except ApiError:
            raise
        except InputError as error:
            raise ApiError(f"`{param}`: {error}", param=param) from error
        if rate is not None:
            rates.append(rate)
    return rates


def _check_video(
    service: Service, route: Route, data: bytes, param: str, options: Mapping[str, Any]
) -> float | None:
    clip = open_clip(data, max_pixels=service.settings.max_video_pixels)
    width, height = clip.size
    frames = clip.length_at(options.get("fps"))
    service.check_limit("max_pixels", width * height, param)
    service.check_limit("max_frames", max(frames, clip.stated_frames), param)
    service.check_limit("max_video_pixels", width * height * max(frames, clip.stated_frames), param)
    # A video may be stored on its side, so a side that is left out could follow either shape.
    for shape in ((width, height), (height, width)):
        sized = with_missing_side(options, Image.new("1", shape))
        if "width" in sized:
            check_pixels(service, sized, default_dimensions(route))
            pixels = sized["width"] * sized["height"] * options.get("num_frames", frames)
            service.check_limit("max_video_pixels", pixels, "size")
    return clip.fps
