"""Serves the generation and the editing of pictures."""

import asyncio
import base64
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from PIL import Image, ImageOps
from pydantic import AliasChoices, Field

from omni_core.api import Notice, Picture, Preview, Progress, Provenance
from omni_core.media.images import encode_image
from omni_core.options.diffusion import DiffusionOptions
from omni_core.options.request import RequestOptions
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.runtime.result import seeds_of_pictures
from omni_core.server.abilities import Route
from omni_core.server.bodies import NO_VALUE, HarmlessValues, option_field
from omni_core.server.cache_salt import cache_salt_option
from omni_core.server.client_options import MAX_PICTURES, vet_options
from omni_core.server.diffusion_bodies import DiffusionBody, MediaField
from omni_core.server.errors import ApiError
from omni_core.server.forms import openapi_body, read_body
from omni_core.server.inputs import picture_field
from omni_core.server.notices import notices_field
from omni_core.server.provenance import ProvenanceField
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.service import Served, Service, needs
from omni_core.server.sizes import check_pixels, with_missing_side

router = APIRouter(dependencies=[needs("images")])

_UNSUPPORTED = ("complexity", "frame_duration_ms", "input_fidelity", "markup", "style", "svg")
_ZERO_USAGE = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}
_BEST_QUALITY = 100


class ImageRequest(DiffusionBody):
    """An ImageRequest asks for pictures, and says how they should be encoded and sent."""

    harmless_values: ClassVar[HarmlessValues] = {
        "background": ("auto", "opaque"),
        "frame_count": (1,),
        "moderation": ("auto", "low"),
        "quality": ("auto", "standard"),
        **dict.fromkeys(_UNSUPPORTED, NO_VALUE),
    }

    n: int | None = option_field(RequestOptions, "n")
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: Annotated[int, Field(ge=0, le=_BEST_QUALITY)] | None = None
    response_format: Literal["b64_json", "url"] | None = None
    stream: bool | None = None
    progress: bool | None = Field(None, description="Adds an event for each step to the stream.")
    partial_images: int | None = option_field(DiffusionOptions, "partial_images")
    provenance: ProvenanceField = None

    def options(self) -> dict[str, Any]:
        options = super().options()
        if not self.partial_images:  # Clients send 0, also to a stage that has no such option.
            options.pop("partial_images", None)
        return options


class ImageEditRequest(ImageRequest):
    """An ImageEditRequest also has the pictures to start from, and perhaps a mask."""

    image: MediaField = Field(validation_alias=AliasChoices("image", "images"))
    mask: MediaField = Field(None, description="A mask that is transparent where to edit")
    mask_image: MediaField = option_field(DiffusionOptions, "mask_image")
    strength: float | None = option_field(DiffusionOptions, "strength")


@router.post("/v1/images/generations")
async def generate_images(service: Served, body: ImageRequest) -> Response:
    """Makes pictures from a prompt."""
    route = _checked_route(service, body)
    options = await vet_options(service, route, body.options())
    options |= cache_salt_option(route, body)
    stream = await service.prepare(
        route, body.prompt, n=body.n or 1, seed=body.seed, options=options
    )
    return await _answer(stream, body, route, "image_generation")


@router.post("/v1/images/edits", openapi_extra=openapi_body(ImageEditRequest))
async def edit_image(service: Served, request: Request) -> Response:
    """Makes pictures from a prompt and other pictures."""
    body = await read_body(service, request, ImageEditRequest)
    route = _checked_route(service, body)
    sources = body.image if isinstance(body.image, list) else [body.image]
    if not 1 <= len(sources) <= MAX_PICTURES:
        message = f"`image` has {len(sources)} pictures. Send from 1 to {MAX_PICTURES}."
        raise ApiError(message, param="image")
    if body.mask is not None and body.mask_image is not None:
        raise ApiError("Give `mask` or `mask_image`, not both.", param="mask")
    options = await vet_options(service, route, body.options())
    options |= cache_salt_option(route, body)
    pictures = [await picture_field(service, source, "image") for source in sources]
    first = pictures[0]
    check_pixels(service, with_missing_side(options, first), defaults={})
    if body.mask is not None:
        mask = await picture_field(service, body.mask, "mask")
        options["mask_image"] = await asyncio.to_thread(_white_where_transparent, mask)
    mask_image = options.get("mask_image")
    if isinstance(mask_image, Image.Image) and mask_image.size != first.size:
        param = "mask_image" if body.mask is None else "mask"
        message = f"`{param}` must have the size of `image`, {first.width}x{first.height}."
        raise ApiError(message, param=param)
    stream = await service.prepare(
        route,
        body.prompt,
        input=pictures if len(pictures) > 1 else first,
        n=body.n or 1,
        seed=body.seed,
        options=options,
    )
    return await _answer(stream, body, route, "image_edit")


def _checked_route(service: Service, body: ImageRequest) -> Route:
    """Returns a request's route, once the fields that no stage reads have been checked."""
    route = service.route("images", body.model)
    service.check_limit("max_n", body.n or 1, "n")
    is_lossy = body.output_compression not in (None, _BEST_QUALITY)
    if is_lossy and body.output_format in (None, "png"):
        message = "`output_compression` needs an `output_format` of jpeg or webp."
        raise ApiError(message, param="output_compression")
    if body.progress and not body.stream:
        raise ApiError("`progress` needs `stream`. Set both.", param="progress")
    if body.partial_images and not body.stream:
        raise ApiError("`partial_images` needs `stream`. Set both.", param="partial_images")
    if body.stream and body.response_format == "url":
        message = "A stream's pictures come as `b64_json`. Leave `response_format` out."
        raise ApiError(message, param="response_format")
    return route


def _white_where_transparent(mask: Image.Image) -> Image.Image:
    """Converts OpenAI's form of a mask into diffusers'."""
    white = ImageOps.invert(mask.convert("RGBA").getchannel("A"))
    if white.getbbox() is None:
        raise ApiError(
            "`mask` has nothing transparent, so nothing would be edited. Send a mask that is "
            "white where to edit as `mask_image`.",
            param="mask",
        )
    return white


async def _answer(
    stream: AsyncRequestStream, body: ImageRequest, route: Route, event_prefix: str
) -> Response:
    if body.stream:
        return EventStreamResponse(_events(stream, body, route, event_prefix))
    result = await stream.result()
    images = result.images

    def encode_response() -> JsonResponse:
        pictures = zip(images, result.provenance, seeds_of_pictures(result), strict=True)
        data = [
            _encoded_image(image, body, provenance) | {"seed": seed}
            for image, provenance, seed in pictures
        ]
        answer = {"created": int(time.time()), "data": data, "seed": stream.seed}
        return JsonResponse(answer | _image_fields(images[0], body) | notices_field(result.notices))

    return await asyncio.to_thread(encode_response)


async def _events(
    stream: AsyncRequestStream, body: ImageRequest, route: Route, event_prefix: str
) -> AsyncGenerator[dict[str, Any], None]:
    last_stage = route[-1].config.stage_id
    notices: list[Notice] = []
    with stream:
        async for chunk in stream:
            if isinstance(chunk, Progress) and body.progress and chunk.stage == last_stage:
                yield {"type": f"{event_prefix}.progress", "step": chunk.step, "total": chunk.total}
            elif isinstance(chunk, Notice):
                notices.append(chunk)
            elif isinstance(chunk, Preview) and body.partial_images:
                yield {
                    "type": f"{event_prefix}.partial_image",
                    "partial_image_index": chunk.index,
                    **await asyncio.to_thread(_event_fields, chunk, stream.seed, body),
                }
            elif isinstance(chunk, Picture):
                # A notice comes before the picture that it is about, so the last event has all.
                yield {
                    "type": f"{event_prefix}.completed",
                    "usage": _ZERO_USAGE,
                    **notices_field(notices),
                    **await asyncio.to_thread(_event_fields, chunk, stream.seed, body),
                }


def _event_fields(chunk: Picture | Preview, first_seed: int, body: ImageRequest) -> dict[str, Any]:
    provenance = chunk.provenance if isinstance(chunk, Picture) else None
    return {
        "created_at": int(time.time()),
        "index": chunk.sample,
        "seed": first_seed + chunk.sample,
        "quality": "auto",
        **_image_fields(chunk.image, body),
        **_encoded_image(chunk.image, body, provenance),
    }


def _image_fields(image: Image.Image, body: ImageRequest) -> dict[str, Any]:
    return {
        "size": f"{image.width}x{image.height}",
        "output_format": body.output_format or "png",
        "background": "transparent" if image.has_transparency_data else "opaque",
    }


def _encoded_image(
    image: Image.Image, body: ImageRequest, provenance: Provenance | None
) -> dict[str, Any]:
    format = body.output_format or "png"
    quality = _BEST_QUALITY if body.output_compression is None else body.output_compression
    content = encode_image(image, format, quality, provenance, body.provenance)
    text = base64.b64encode(content).decode()
    if body.response_format == "url":
        return {"url": f"data:image/{format};base64,{text}"}
    return {"b64_json": text}
