"""Serves transcriptions and translations, as text, JSON, subtitles or events."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, File, Response, UploadFile
from pydantic import Field

from omni_core.api import Notice, Segment, Text
from omni_core.media.damage import Damage
from omni_core.media.subtitles import (
    format_srt,
    format_vtt,
    main_language,
    segment_records,
    word_record,
)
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
    stream_include_usage: bool = False
    stream_continuous_usage_stats: bool = False
    """vLLM's fields, which put the usage on the last event of a stream, and on each one."""
    beam_size: int | None = option_field(TranscribeOptions, "beam_size")
    vad: bool | None = option_field(TranscribeOptions, "vad")
    skip_damaged: bool | None = option_field(TranscribeOptions, "skip_damaged")
    granularities: list[Literal["segment", "word"]] = Field([], alias="timestamp_granularities[]")
    timestamp_granularities: list[Literal["segment", "word"]] = Field([])
    """OpenAI's clients add brackets to this name, and a form that is written by hand may not."""

    def all_granularities(self) -> list[Literal["segment", "word"]]:
        """Returns the granularities that were asked for, under either name."""
        return self.granularities + self.timestamp_granularities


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
    usage = {"usage": {"type": "duration", "seconds": seconds}}
    if body.stream:
        return EventStreamResponse(_events(stream, body, usage))
    with stream:
        chunks = [chunk async for chunk in stream]
    text = "".join(chunk.text for chunk in chunks if isinstance(chunk, Text))
    segments = [chunk for chunk in chunks if isinstance(chunk, Segment)]
    notices = [chunk for chunk in chunks if isinstance(chunk, Notice)]
    if format == "text":
        return Response(f"{text}\n", media_type="text/plain", headers=notices_header(notices))
    if format in ("srt", "vtt"):
        media_type = "text/vtt" if format == "vtt" else "text/plain"
        # Cutting hours of speech into cues takes seconds, which the loop must not wait for.
        subtitles = await asyncio.to_thread(format_vtt if format == "vtt" else format_srt, segments)
        return Response(subtitles, media_type=media_type, headers=notices_header(notices))
    answer: dict[str, Any] = {"text": text, **usage}
    if format == "verbose_json":
        language = "english" if task == "translate" else main_language(segments)
        answer |= {"task": task, "language": language, "duration": seconds}
        answer |= _timed_fields(segments, body.all_granularities() or ["segment"])
    return JsonResponse(answer | notices_field(notices))


def _timed_fields(segments: Sequence[Segment], granularities: Sequence[str]) -> dict[str, Any]:
    fields = {}
    if "segment" in granularities:
        fields["segments"] = segment_records(segments)
    if "word" in granularities:
        fields["words"] = [word_record(word) for segment in segments for word in segment.words]
        if segments and not fields["words"]:
            why = 'cannot have "word": this model times only segments'
            raise _unsupported("timestamp_granularities", why)
    return fields


def _refuse_unsupported(body: TranscriptionRequest) -> None:
    format = body.response_format
    if format == "diarized_json":
        raise _unsupported(
            "response_format", "cannot be diarized_json: speakers are not told apart"
        )
    if extras := list(body.extras()):
        raise _unsupported(extras[0].partition("[")[0], "is not available on this server")
    if body.all_granularities() and format not in _TIMED_FORMATS:
        raise _unsupported("timestamp_granularities", "needs the `response_format` verbose_json")
    if body.stream and format in _TIMED_FORMATS:
        raise _unsupported("stream", f"gives only text, not {format}")


def _options(route: Route, body: TranscriptionRequest, task: str) -> dict[str, Any]:
    options: dict[str, Any] = {"language": body.language}
    if task == "translate" or reads_option(route, "task"):
        options["task"] = task
    for name, value in (("beam_size", body.beam_size), ("vad", body.vad)):
        if value is not None and not reads_option(route, name):
            raise _unsupported(name, "is not an option of this model")
        options[name] = value
    if body.skip_damaged:
        options["skip_damaged"] = True
    is_timed = body.response_format in _TIMED_FORMATS
    if reads_option(route, "timestamps"):
        options["timestamps"] = is_timed
    elif is_timed:
        raise _unsupported("response_format", "must be json or text: this model gives no times")
    if route[0].info.transcribes:
        # OpenAI's 0 means to start at 0 and rise where that fails, which is the stage's default.
        options["transcript_temperature"] = body.temperature or None
    elif body.temperature or reads_option(route, "temperature"):
        options["temperature"] = body.temperature  # Such a stage knows only OpenAI's name for it.
    return options


def _unsupported(param: str, why: str) -> ApiError:
    return ApiError(f"`{param}` {why}. Leave it out.", code="unsupported_parameter", param=param)


async def _events(
    stream: AsyncRequestStream, body: TranscriptionRequest, usage: dict[str, Any]
) -> AsyncGenerator[object, None]:
    each_usage = usage if body.stream_continuous_usage_stats else {}
    last_usage = usage if body.stream_include_usage else each_usage
    text = ""
    notices = []
    with stream:
        async for chunk in stream:
            if isinstance(chunk, Text) and chunk.text:
                text += chunk.text
                yield {"type": "transcript.text.delta", "delta": chunk.text, **each_usage}
            elif isinstance(chunk, Notice):
                notices.append(chunk)
    yield {"type": "transcript.text.done", "text": text, **last_usage, **notices_field(notices)}
    yield "[DONE]"
