"""Transcriptions and translations, as text, JSON, subtitles or events."""

import html
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, File, Response, UploadFile
from pydantic import Field

from omni_core.api import Notice, Segment, Text
from omni_core.media.damage import Damage
from omni_core.options.checks import MAX_PROMPT
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.bodies import Form, Name, Seed
from omni_core.server.errors import ApiError
from omni_core.server.notices import notices_field, notices_header
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.service import Served, Service, needs
from omni_core.server.sounds import sound_seconds
from omni_core.server.voices import reads

router = APIRouter(dependencies=[needs("transcription")])

_TIMED = ("verbose_json", "srt", "vtt")
_DAMAGE_REMEDY = "Send a whole copy of it, or `skip_damaged=true` to transcribe what remains."


class TranscriptionRequest(Form):
    idle: ClassVar = {"chunking_strategy": ("auto",)}

    file: UploadFile
    language: Name | None = None
    prompt: Annotated[str, Field(max_length=MAX_PROMPT)] | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt", "diarized_json"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Seed | None = None
    stream: bool = False
    skip_damaged: bool = False
    granularities: list[Literal["segment", "word"]] = Field([], alias="timestamp_granularities[]")


@router.post("/v1/audio/transcriptions")
async def create_transcription(
    service: Served, body: Annotated[TranscriptionRequest, File()]
) -> Response:
    return await _answer(service, body, "transcribe")


@router.post("/v1/audio/translations")
async def create_translation(
    service: Served, body: Annotated[TranscriptionRequest, File()]
) -> Response:
    return await _answer(service, body, "translate")


async def _answer(service: Service, body: TranscriptionRequest, task: str) -> Response:
    route, format = service.route("transcription", body.model), body.response_format
    _check(body)
    options, data = _options(route, body, task), await body.file.read()
    damage = Damage(is_allowed=body.skip_damaged, remedy=_DAMAGE_REMEDY)
    seconds = round(await sound_seconds(service, data, "file", damage), 3)
    flight = await service.prepare(route, body.prompt, input=data, seed=body.seed, options=options)
    if body.stream:
        return EventStreamResponse(_events(flight))
    with flight:
        chunks = [chunk async for chunk in flight]
    text = "".join(chunk.text for chunk in chunks if isinstance(chunk, Text))
    segments = [chunk for chunk in chunks if isinstance(chunk, Segment)]
    notices = [chunk for chunk in chunks if isinstance(chunk, Notice)]
    if format == "text":
        return Response(f"{text}\n", media_type="text/plain", headers=notices_header(notices))
    if format in ("srt", "vtt"):
        media_type = "text/vtt" if format == "vtt" else "text/plain"
        return Response(
            subtitles(segments, format), media_type=media_type, headers=notices_header(notices)
        )
    answer: dict[str, Any] = {"text": text, "usage": {"type": "duration", "seconds": seconds}}
    if format == "verbose_json":
        heard = next((own.language for own in segments if own.language), "unknown")
        answer |= {"task": task, "language": "english" if task == "translate" else heard}
        answer["duration"] = seconds
        answer["segments"] = [
            {"id": index, "start": round(own.start, 3), "end": round(own.end, 3), "text": own.text}
            for index, own in enumerate(segments)
        ]
    return JsonResponse(answer | notices_field(notices))


def _check(body: TranscriptionRequest) -> None:
    format = body.response_format
    if format == "diarized_json":
        raise _lacking("response_format", "cannot be diarized_json: speakers are not told apart")
    for name in body.extras():
        raise _lacking(name.partition("[")[0], "is not available on this server")
    if "word" in body.granularities:
        raise _lacking("timestamp_granularities", 'cannot have "word": only segments are timed')
    if body.granularities and format not in _TIMED:
        raise _lacking("timestamp_granularities", "needs the `response_format` verbose_json")
    if body.stream and format in _TIMED:
        raise _lacking("stream", f"gives only text, not {format}")


def _options(route: Route, body: TranscriptionRequest, task: str) -> dict[str, Any]:
    options: dict[str, Any] = {"language": body.language}
    if task == "translate" or reads(route, "task"):
        options["task"] = task
    if body.skip_damaged:
        options["skip_damaged"] = True
    if body.response_format in _TIMED:
        if not reads(route, "timestamps"):
            raise _lacking("response_format", "must be json or text: this model gives no times")
        options["timestamps"] = True
    name = "transcript_temperature" if route[0].info.transcribes else "temperature"
    if body.temperature or reads(route, name):
        options[name] = body.temperature
    return options


def _lacking(param: str, why: str) -> ApiError:
    return ApiError(f"`{param}` {why}. Leave it out.", code="unsupported_parameter", param=param)


async def _events(flight: AsyncRequestStream) -> AsyncGenerator[object, None]:
    text, notices = "", []
    with flight:
        async for chunk in flight:
            if isinstance(chunk, Text) and chunk.text:
                text += chunk.text
                yield {"type": "transcript.text.delta", "delta": chunk.text}
            elif isinstance(chunk, Notice):
                notices.append(chunk)
    yield {"type": "transcript.text.done", "text": text, **notices_field(notices)}
    yield "[DONE]"


def subtitles(segments: Sequence[Segment], format: str) -> str:
    """In srt or vtt. A blank line or an arrow in a segment's text would start another cue."""

    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        mark = "." if format == "vtt" else ","
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    cues = ["WEBVTT\n\n"] if format == "vtt" else []
    for number, segment in enumerate((own for own in segments if own.text.strip()), 1):
        text = " ".join(segment.text.split())
        times = f"{clock(segment.start)} --> {clock(segment.end)}"
        if format == "vtt":
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{times}\n{text.replace('-->', '-- >')}\n\n")
    return "".join(cues)
