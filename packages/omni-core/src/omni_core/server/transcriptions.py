"""Serves transcriptions and translations, as text, JSON, subtitles or events."""

import html
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, File, Response, UploadFile
from pydantic import Field

from omni_core.api import Notice, Segment, Text
from omni_core.media.damage import Damage
from omni_core.options.request import RequestOptions
from omni_core.options.transcribe import TranscribeOptions
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.bodies import FormBody, option_field
from omni_core.server.errors import ApiError
from omni_core.server.notices import notices_field, notices_header
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.service import Served, Service, needs
from omni_core.server.sounds import sound_seconds
from omni_core.server.voices import reads_option

router = APIRouter(dependencies=[needs("transcription")])

_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_DAMAGE_REMEDY = "Send a whole copy of it, or `skip_damaged=true` to transcribe what remains."


class TranscriptionRequest(FormBody):
    """A TranscriptionRequest has a recording, and says in what form its text is wanted."""

    harmless_values: ClassVar = {"chunking_strategy": ("auto",)}

    file: UploadFile
    language: str | None = option_field(TranscribeOptions, "language")
    prompt: str | None = option_field(RequestOptions, "prompt")
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt", "diarized_json"] = "json"
    temperature: float | None = option_field(TranscribeOptions, "transcript_temperature")
    stream: bool = False
    skip_damaged: bool | None = option_field(TranscribeOptions, "skip_damaged")
    granularities: list[Literal["segment", "word"]] = Field([], alias="timestamp_granularities[]")


@router.post("/v1/audio/transcriptions")
async def create_transcription(
    service: Served, body: Annotated[TranscriptionRequest, File()]
) -> Response:
    """Writes down what is said in a recording."""
    return await _answer(service, body, "transcribe")


@router.post("/v1/audio/translations")
async def create_translation(
    service: Served, body: Annotated[TranscriptionRequest, File()]
) -> Response:
    """Translates what is said in a recording into English."""
    return await _answer(service, body, "translate")


async def _answer(service: Service, body: TranscriptionRequest, task: str) -> Response:
    route = service.route("transcription", body.model)
    format = body.response_format
    _refuse_unsupported(body)
    options = _options(route, body, task)
    data = await body.file.read()
    damage = Damage(is_allowed=bool(body.skip_damaged), remedy=_DAMAGE_REMEDY)
    seconds = round(await sound_seconds(service, data, "file", damage), 3)
    stream = await service.prepare(route, body.prompt, input=data, seed=body.seed, options=options)
    if body.stream:
        return EventStreamResponse(_events(stream))
    with stream:
        chunks = [chunk async for chunk in stream]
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
        answer |= _verbose_fields(task, segments, seconds)
    return JsonResponse(answer | notices_field(notices))


def _verbose_fields(task: str, segments: Sequence[Segment], seconds: float) -> dict[str, Any]:
    language = next((segment.language for segment in segments if segment.language), "unknown")
    return {
        "task": task,
        "language": "english" if task == "translate" else language,
        "duration": seconds,
        "segments": [
            {
                "id": index,
                "start": round(segment.start, 3),
                "end": round(segment.end, 3),
                "text": segment.text,
            }
            for index, segment in enumerate(segments)
        ],
    }


def _refuse_unsupported(body: TranscriptionRequest) -> None:
    format = body.response_format
    if format == "diarized_json":
        raise _unsupported(
            "response_format", "cannot be diarized_json: speakers are not told apart"
        )
    if extras := list(body.extras()):
        raise _unsupported(extras[0].partition("[")[0], "is not available on this server")
    if "word" in body.granularities:
        raise _unsupported("timestamp_granularities", 'cannot have "word": only segments are timed')
    if body.granularities and format not in _TIMED_FORMATS:
        raise _unsupported("timestamp_granularities", "needs the `response_format` verbose_json")
    if body.stream and format in _TIMED_FORMATS:
        raise _unsupported("stream", f"gives only text, not {format}")


def _options(route: Route, body: TranscriptionRequest, task: str) -> dict[str, Any]:
    options: dict[str, Any] = {"language": body.language}
    if task == "translate" or reads_option(route, "task"):
        options["task"] = task
    if body.skip_damaged:
        options["skip_damaged"] = True
    if body.response_format in _TIMED_FORMATS:
        if not reads_option(route, "timestamps"):
            raise _unsupported("response_format", "must be json or text: this model gives no times")
        options["timestamps"] = True
    # A stage that does not declare itself a transcriber knows only OpenAI's name for it.
    name = "transcript_temperature" if route[0].info.transcribes else "temperature"
    if body.temperature or reads_option(route, name):
        options[name] = body.temperature
    return options


def _unsupported(param: str, why: str) -> ApiError:
    return ApiError(f"`{param}` {why}. Leave it out.", code="unsupported_parameter", param=param)


async def _events(stream: AsyncRequestStream) -> AsyncGenerator[object, None]:
    text = ""
    notices = []
    with stream:
        async for chunk in stream:
            if isinstance(chunk, Text) and chunk.text:
                text += chunk.text
                yield {"type": "transcript.text.delta", "delta": chunk.text}
            elif isinstance(chunk, Notice):
                notices.append(chunk)
    yield {"type": "transcript.text.done", "text": text, **notices_field(notices)}
    yield "[DONE]"


def subtitles(segments: Sequence[Segment], format: str) -> str:
    """Returns segments as subtitles, in the format "srt" or "vtt"."""

    def timestamp(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        mark = "." if format == "vtt" else ","
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    cues = ["WEBVTT\n\n"] if format == "vtt" else []
    spoken = [segment for segment in segments if segment.text.strip()]
    for number, segment in enumerate(spoken, 1):
        # A blank line or an arrow in the text would start another cue, so neither is let through.
        text = " ".join(segment.text.split())
        times = f"{timestamp(segment.start)} --> {timestamp(segment.end)}"
        if format == "vtt":
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{times}\n{text.replace('-->', '-- >')}\n\n")
    return "".join(cues)
