"""Serves speech, which is sent as each sentence is made, and the list of voices."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from omni_core.api import Audio, Notice
from omni_core.media.audio_writer import FORMATS, AudioEncoder, AudioFileFormat
from omni_core.options.speech import MAX_SERVED_SPEECH, CloningOptions
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.bodies import ANY_VALUE, Body, option_field
from omni_core.server.client_options import vet_options
from omni_core.server.errors import ApiError
from omni_core.server.notices import notices_field, notices_header
from omni_core.server.provenance import ProvenanceField
from omni_core.server.replies import EventStreamResponse, JsonResponse, StreamedResponse
from omni_core.server.service import Served, Service, needs
from omni_core.server.sounds import sound_field
from omni_core.server.voices import (
    Voice,
    check_language,
    default_voice,
    reads_option,
    voice_options,
    voices_of,
)

router = APIRouter(dependencies=[needs("speech")])

_DELTA_BYTES = 24000  # Some clients refuse a line of over 64 kB.
_WHY_UNSUPPORTED = {
    "ref_audio": "cannot clone a voice",
    "ref_text": "cannot clone a voice",
    "instructions": "cannot follow instructions",
    "speed": "has one speed",
}
"""By field, what to say about a model that does not read it."""


class SpeechRequest(Body):
    """A SpeechRequest has a text to speak, and says in what voice and format."""

    # vLLM-Omni's clients send `stream`. Every answer here is streamed.
    harmless_values: ClassVar = {"stream": ANY_VALUE}

    input: Annotated[str, Field(max_length=MAX_SERVED_SPEECH)]
    voice: Voice | None = None
    response_format: AudioFileFormat | None = None
    stream_format: Literal["audio", "sse"] | None = None
    speed: float | None = option_field(CloningOptions, "speed")
    language: str | None = option_field(CloningOptions, "language")
    instructions: str | None = option_field(CloningOptions, "instructions")
    ref_audio: str | None = option_field(CloningOptions, "ref_audio")
    ref_text: str | None = option_field(CloningOptions, "ref_text")
    input_reference: str | None = Field(
        None, description="The sound that a diffusion model starts from, as a data URI or a URL."
    )
    provenance: ProvenanceField = None


@router.post("/v1/audio/speech")
async def create_speech(service: Served, body: SpeechRequest) -> Response:
    """Speaks a text, or makes the sound that it describes."""
    route = service.route("speech", body.model)
    is_diffusion = route[0].info.is_diffusion  # To these, an empty prompt is a real one.
    if not (body.input.strip() or is_diffusion):
        raise ApiError("`input` is blank. Give the text to say.", param="input")
    options = await _options(service, route, body)
    sound = None
    if body.input_reference is not None:
        if not (is_diffusion and Audio in route[0].info.takes):
            name = service.model(body.model, "speech").name
            message = f"{name} takes no input sound. Leave it out."
            raise ApiError(message, code="unsupported_parameter", param="input_reference")
        sound = await sound_field(service, body.input_reference, "input_reference")
    stream = await service.prepare(route, body.input, input=sound, seed=body.seed, options=options)
    format = body.response_format or "mp3"
    headers = {"X-Seed": str(stream.seed)}
    notices: list[Notice] = []
    pieces = _encoded_pieces(stream, AudioEncoder(format, level=body.provenance), notices)
    if body.stream_format == "sse":
        return EventStreamResponse(_events(pieces, notices), headers)

    async def content() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            async for piece in pieces:
                # The headers are sent with the first piece, so they hold the notices up to then.
                response.headers.update(notices_header(notices))
                yield piece

    response = StreamedResponse(content(), FORMATS[format].media_type, headers)
    return response


@router.get("/v1/audio/voices")
async def list_voices(service: Served, model: str | None = None) -> Response:
    """Lists the voices that a request may name."""
    route = service.model(model, "speech").routes[service.require("speech", model=model)]
    default = default_voice(route) or "default"
    names = sorted({default, *voices_of(route)})
    return JsonResponse({"voices": names, "uploaded_voices": [], "default": default})


async def _options(service: Service, route: Route, body: SpeechRequest) -> dict[str, Any]:
    voice = voice_options(route, body.voice)
    options = body.options()
    for name in (*_WHY_UNSUPPORTED, "language"):
        if options.get(name) == "":  # An empty field asks for nothing.
            del options[name]
    if body.speed == 1 and not reads_option(route, "speed"):
        del options["speed"]
    # A diffusion stage refuses for itself whatever its pipeline has no argument for.
    if not any(pool.info.is_diffusion for pool in route):
        for name, reason in _WHY_UNSUPPORTED.items():
            if name in options and not reads_option(route, name):
                model = service.model(body.model, "speech").name
                message = f"{model} {reason}, so it takes no `{name}`. Leave it out."
                raise ApiError(message, code="unsupported_parameter", param=name)
        if "language" in options and not reads_option(route, "language"):
            check_language(route, voice.get("voice"), options.pop("language"))
    return await vet_options(service, route, options) | voice


async def _encoded_pieces(
    stream: AsyncRequestStream, encoder: AudioEncoder, notices: list[Notice]
) -> AsyncGenerator[bytes, None]:
    """Yields the encoded sound, and adds the stages' notices to `notices` as they come."""
    with stream:
        async for chunk in stream:
            if isinstance(chunk, Notice):
                notices.append(chunk)
            elif isinstance(chunk, Audio):
                data = await asyncio.to_thread(encoder.feed, chunk)
                if data:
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
