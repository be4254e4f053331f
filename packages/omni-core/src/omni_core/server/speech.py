"""Speech, sent as each sentence is made, and the list of voices."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from omni_core.api import Audio, Notice
from omni_core.media.audio_writer import FORMATS, Encoder, Format
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.bodies import HINT, Body, Name, Seed
from omni_core.server.diffusion_options import diffusion_options
from omni_core.server.errors import ApiError
from omni_core.server.inputs import media_bytes
from omni_core.server.notices import notices_field, notices_header
from omni_core.server.replies import EventStreamResponse, JsonResponse, StreamedResponse
from omni_core.server.service import Served, Service, needs
from omni_core.server.sounds import sound_seconds
from omni_core.server.voices import (
    Voice,
    check_language,
    default_voice,
    reads,
    voice_options,
    voices_of,
)

router = APIRouter(dependencies=[needs("speech")])

MAX_INPUT = 4096
"""Characters, as OpenAI's."""

_DELTA_BYTES = 24000  # Some clients refuse a line of over 64 kB.
_LACKS = {
    "ref_audio": "cannot clone a voice",
    "ref_text": "cannot clone a voice",
    "instructions": "cannot follow instructions",
    "speed": "has one speed",
}

Words = Annotated[str, Field(max_length=MAX_INPUT)]


class SpeechRequest(Body):
    idle: ClassVar = {"stream": HINT}  # vLLM-Omni's. Every answer here is streamed.

    input: Words
    voice: Voice | None = None
    response_format: Format | None = None
    stream_format: Literal["audio", "sse"] | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] | None = None
    seed: Seed | None = None
    language: Name | None = None
    instructions: Words | None = None
    ref_audio: str | None = None
    ref_text: Words | None = None


@router.post("/v1/audio/speech")
async def create_speech(service: Served, body: SpeechRequest) -> Response:
    route = service.route("speech", body.model)
    if not body.input.strip():
        raise ApiError("`input` is blank. Give the text to say.", param="input")
    options = await _options(service, route, body)
    flight = await service.prepare(route, body.input, seed=body.seed, options=options)
    format, headers = body.response_format or "mp3", {"X-Seed": str(flight.seed)}
    notices: list[Notice] = []
    pieces = _pieces(flight, format, notices)
    if body.stream_format == "sse":
        return EventStreamResponse(_events(pieces, notices), headers)

    async def sound() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            async for piece in pieces:
                # The headers are sent with the first piece, so they hold the notices up to then.
                response.headers.update(notices_header(notices))
                yield piece

    response = StreamedResponse(sound(), FORMATS[format].media_type, headers)
    return response


@router.get("/v1/audio/voices")
async def list_voices(service: Served, model: str | None = None) -> Response:
    route = service.model(model).routes[service.require("speech", model=model)]
    default = default_voice(route) or "default"
    names = sorted({default, *voices_of(route)})
    return JsonResponse({"voices": names, "uploaded_voices": [], "default": default})


async def _options(service: Service, route: Route, body: SpeechRequest) -> dict[str, Any]:
    options = voice_options(route, body.voice)
    diffuses = any(pool.info.is_diffusion for pool in route)
    fields = body.model_dump(include={*_LACKS, "language"})
    given = {name: value for name, value in fields.items() if value}
    if body.speed == 1 and not reads(route, "speed"):
        del given["speed"]
    if not diffuses:  # A diffusers pipeline's own arguments decide there.
        for name in (name for name in _LACKS if name in given and not reads(route, name)):
            model = service.model(body.model).name
            message = f"{model} {_LACKS[name]}, so it takes no `{name}`. Leave it out."
            raise ApiError(message, code="unsupported_parameter", param=name)
        if "language" in given and not reads(route, "language"):
            check_language(route, options.get("voice"), given.pop("language"))
    given |= body.extras()
    if diffuses:
        given = await diffusion_options(service, route, given)
    elif isinstance(steps := given.get("num_inference_steps"), int):
        service.check_limit("max_steps", steps, "num_inference_steps")
    if "ref_audio" in given:
        given["ref_audio"] = await media_bytes(service, given["ref_audio"], "ref_audio")
        await sound_seconds(service, given["ref_audio"], "ref_audio")
    return given | options


async def _pieces(
    flight: AsyncRequestStream, format: Format, notices: list[Notice]
) -> AsyncGenerator[bytes, None]:
    """The encoded sound. It adds the stages' notices to `notices` as they come."""
    encoder = Encoder(format)
    with flight:
        async for chunk in flight:
            if isinstance(chunk, Notice):
                notices.append(chunk)
            elif isinstance(chunk, Audio) and (
                data := await asyncio.to_thread(encoder.feed, chunk)
            ):
                yield data
    yield await asyncio.to_thread(encoder.finish)


async def _events(
    pieces: AsyncGenerator[bytes, None], notices: list[Notice]
) -> AsyncGenerator[object, None]:
    async with aclosing(pieces):
        async for piece in pieces:
            for start in range(0, len(piece), _DELTA_BYTES):
                audio = base64.b64encode(piece[start : start + _DELTA_BYTES]).decode()
                yield {"type": "speech.audio.delta", "audio": audio}
    yield {"type": "speech.audio.done", **notices_field(notices)}
    yield "[DONE]"
