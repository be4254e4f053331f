"""Image generations and edits."""

import asyncio
import base64
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from PIL import Image, ImageOps
from pydantic import AliasChoices, Field

from omni_core.api import Notice, Picture, Progress
from omni_core.media.images import encode_image
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.bodies import Count
from omni_core.server.cache_salt import cache_salt_option
from omni_core.server.diffusion_bodies import DiffusionBody, Media, documented, read_body
from omni_core.server.diffusion_options import (
    MAX_PICTURES,
    check_pixels,
    diffusion_options,
    given_picture,
    with_missing_side,
)
from omni_core.server.errors import ApiError
from omni_core.server.notices import notices_field
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.service import Served, Service, needs

router = APIRouter(dependencies=[needs("images")])

_LACKING = ("complexity", "frame_duration_ms", "input_fidelity", "markup", "style", "svg")
_NO_TOKENS = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
_USAGE = {**_NO_TOKENS, "input_tokens_details": {"image_tokens": 0, "text_tokens": 0}}


class Generation(DiffusionBody):
    idle: ClassVar[Mapping[str, tuple[object, ...] | None]] = {
        "background": ("auto", "opaque"),
        "frame_count": (1,),
        "moderation": ("auto", "low"),
        "partial_images": (0,),
        "quality": ("auto", "standard"),
        **dict.fromkeys(_LACKING, ()),
    }

    n: Count | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None
    response_format: Literal["b64_json", "url"] | None = None
    stream: bool | None = None
    progress: bool | None = Field(None, description="Adds an event for each step to the stream.")


class Edit(Generation):
    image: Media = Field(validation_alias=AliasChoices("image", "images"))
    mask: Media = Field(None, description="Transparent where to edit.")
    mask_image: Media = Field(None, description="White where to edit.")
    strength: float | None = None


@router.post("/v1/images/generations")
async def generate_images(service: Served, body: Generation) -> Response:
    route = _route(service, body)
    options = await diffusion_options(service, route, body.options())
    options |= cache_salt_option(route, body)
    flight = await service.prepare(
        route, body.prompt, n=body.n or 1, seed=body.seed, options=options
    )
    return await _answer(flight, body, route, "image_generation")


@router.post("/v1/images/edits", openapi_extra=documented(Edit))
async def edit_image(service: Served, request: Request) -> Response:
    body = await read_body(service, request, Edit)
    route = _route(service, body)
    sources = body.image if isinstance(body.image, list) else [body.image]
    if not 1 <= len(sources) <= MAX_PICTURES:
        message = f"`image` has {len(sources)} pictures. Send from 1 to {MAX_PICTURES}."
        raise ApiError(message, param="image")
    if body.mask is not None and body.mask_image is not None:
        raise ApiError("Give `mask` or `mask_image`, not both.", param="mask")
    given = body.options("strength") | {"mask_image": body.mask_image}
    options = await diffusion_options(service, route, given)
    options |= cache_salt_option(route, body)
    image, *others = [await given_picture(service, source, "image") for source in sources]
    check_pixels(service, with_missing_side(options, image), {})
    if body.mask is not None:
        mask = await given_picture(service, body.mask, "mask")
        options["mask_image"] = await asyncio.to_thread(_white_where_clear, mask)
    if getattr(options.get("mask_image", image), "size", None) != image.size:
        param = "mask_image" if body.mask is None else "mask"
        message = f"`{param}` must have the size of `image`, {image.width}x{image.height}."
        raise ApiError(message, param=param)
    pictures = [image, *others] if others else image
    flight = await service.prepare(
        route, body.prompt, input=pictures, n=body.n or 1, seed=body.seed, options=options
    )
    return await _answer(flight, body, route, "image_edit")


def _route(service: Service, body: Generation) -> Route:
    route = service.route("images", body.model)
    service.check_limit("max_n", body.n or 1, "n")
    if body.output_compression not in (None, 100) and body.output_format in (None, "png"):
        message = "`output_compression` needs an `output_format` of jpeg or webp."
        raise ApiError(message, param="output_compression")
    if body.progress and not body.stream:
        raise ApiError("`progress` needs `stream`. Set both.", param="progress")
    if body.stream and body.response_format == "url":
        message = "A stream's pictures come as `b64_json`. Leave `response_format` out."
        raise ApiError(message, param="response_format")
    return route


def _white_where_clear(mask: Image.Image) -> Image.Image:
    white = ImageOps.invert(mask.convert("RGBA").getchannel("A"))
    if white.getbbox() is None:
        raise ApiError(
            "`mask` has nothing transparent, so nothing would be edited. Send a mask that is "
            "white where to edit as `mask_image`.",
            param="mask",
        )
    return white


async def _answer(
    flight: AsyncRequestStream, body: Generation, route: Route, kind: str
) -> Response:
    if body.stream:
        return EventStreamResponse(_events(flight, body, route, kind))
    result = await flight.result()
    images = result.images

    def whole() -> JsonResponse:
        data = [_item(own, body) | {"seed": flight.seed + i} for i, own in enumerate(images)]
        about = _about(images[0], body) | notices_field(result.notices)
        return JsonResponse(
            {"created": int(time.time()), "data": data, "seed": flight.seed, **about}
        )

    return await asyncio.to_thread(whole)


async def _events(
    flight: AsyncRequestStream, body: Generation, route: Route, kind: str
) -> AsyncGenerator[dict[str, Any], None]:
    last = route[-1].config.stage_id
    notices: list[Notice] = []
    with flight:
        async for chunk in flight:
            if isinstance(chunk, Progress) and body.progress and chunk.stage == last:
                yield {"type": f"{kind}.progress", "step": chunk.step, "total": chunk.total}
            elif isinstance(chunk, Notice):
                notices.append(chunk)
            elif isinstance(chunk, Picture):
                # A notice comes before the picture that it is about, so the last event has all.
                yield {
                    "type": f"{kind}.completed",
                    "created_at": int(time.time()),
                    "index": chunk.sample,
                    "seed": flight.seed + chunk.sample,
                    "quality": "auto",
                    "usage": _USAGE,
                    **_about(chunk.image, body),
                    **notices_field(notices),
                    **await asyncio.to_thread(_item, chunk.image, body),
                }


def _about(image: Image.Image, body: Generation) -> dict[str, Any]:
    return {
        "size": f"{image.width}x{image.height}",
        "output_format": body.output_format or "png",
        "background": "transparent" if image.has_transparency_data else "opaque",
    }


def _item(image: Image.Image, body: Generation) -> dict[str, Any]:
    format = body.output_format or "png"
    quality = 100 if body.output_compression is None else body.output_compression
    text = base64.b64encode(encode_image(image, format, quality)).decode()
    if body.response_format == "url":
        return {"url": f"data:image/{format};base64,{text}"}
    return {"b64_json": text}
