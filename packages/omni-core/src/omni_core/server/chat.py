"""Serves chat completions: text, recordings and pictures in, and text, speech or pictures out."""

from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from omni_core.media.audio_writer import AudioFileFormat
from omni_core.options.request import RequestOptions
from omni_core.options.text import MAX_MESSAGES, TextOptions
from omni_core.options.transcribe import TranscribeOptions
from omni_core.server.abilities import Ability, writes_text
from omni_core.server.bodies import (
    ANY_VALUE,
    NO_VALUE,
    Body,
    ClosedObject,
    HarmlessValues,
    option_field,
)
from omni_core.server.cache_salt import cache_salt_option
from omni_core.server.chat_answer import ChatAnswer
from omni_core.server.client_options import vet_options
from omni_core.server.errors import ApiError
from omni_core.server.messages import ChatMessage, read_chat
from omni_core.server.provenance import ProvenanceField
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.service import Served, keep_awake_for_request, needs
from omni_core.server.voices import Voice, voice_options

router = APIRouter(dependencies=[needs("chat", "spoken chat", "images")])

Modality = Literal["text", "audio", "image"]


class AudioOutput(ClosedObject):
    """AudioOutput says in what voice and format an answer is spoken."""

    voice: Voice | None = None
    format: Literal["wav", "aac", "mp3", "flac", "opus", "pcm16"] | None = None


class StreamOptions(ClosedObject):
    """StreamOptions say what a streamed answer includes."""

    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatRequest(Body):
    """A ChatRequest has a chat, and says how its next turn is sampled and sent."""

    harmless_values: ClassVar[HarmlessValues] = {
        "metadata": ANY_VALUE,
        "service_tier": ANY_VALUE,
        "prediction": ANY_VALUE,
        "prompt_cache_retention": ANY_VALUE,
        "prompt_cache_options": ANY_VALUE,
        "parallel_tool_calls": ANY_VALUE,
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("store", "logprobs", "top_logprobs"), (False,)),
        **dict.fromkeys(("web_search_options", "moderation", "voice", "ref_audio"), NO_VALUE),
        "logit_bias": ({},),
        "partial_images": (0,),
        "response_format": ({"type": "text"},),
        "verbosity": ("medium",),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    modalities: Annotated[list[Modality], Field(min_length=1)] | None = None
    audio: AudioOutput | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = option_field(RequestOptions, "n")
    max_tokens: int | None = option_field(TextOptions, "max_tokens")
    max_completion_tokens: int | None = option_field(TextOptions, "max_tokens")
    temperature: float | None = option_field(TextOptions, "temperature")
    top_p: float | None = option_field(TextOptions, "top_p")
    frequency_penalty: float | None = option_field(TextOptions, "frequency_penalty")
    presence_penalty: float | None = option_field(TextOptions, "presence_penalty")
    stop: str | list[str] | None = option_field(TextOptions, "stop")
    reasoning_effort: str | None = option_field(TextOptions, "reasoning_effort")
    language: str | None = option_field(TranscribeOptions, "language")
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None
    provenance: ProvenanceField = None


@router.post("/v1/chat/completions")
async def create_chat_completion(service: Served, body: ChatRequest) -> Response:
    """Answers a chat with text, speech or pictures."""
    model = service.model(body.model)
    usual_modality: Modality = "text" if "chat" in model.routes else "image"
    modalities = set(body.modalities or [usual_modality])
    route = service.route(_ability_for(body, modalities), body.model)
    # Its recordings are transcribed first, and a sleep must not come between that and the answer.
    keep_awake_for_request(route)
    n = body.n or 1
    service.check_limit("max_n", n, "n")
    options = body.options()
    options.pop("language", None)  # It is for the recordings, which are transcribed first.
    if body.reasoning_effort == "none" and not any(writes_text(pool) for pool in route):
        del options["reasoning_effort"]  # A picture model does no reasoning.
    options = await vet_options(service, route, options) | cache_salt_option(route, body)
    if "audio" in modalities:
        options |= voice_options(route, body.audio.voice if body.audio else None)
    chat = await read_chat(service, route, body.messages, body.language)
    if chat.history:
        options["messages"] = chat.history
    stream = await service.prepare(
        route, chat.prompt, input=chat.picture, n=n, seed=body.seed, options=options
    )
    answer = ChatAnswer(
        stream,
        model=model.name,
        n=n,
        has_text="text" in modalities,
        audio_format=_audio_format(body) if "audio" in modalities else None,
        notices=chat.notices,
        provenance_level=body.provenance,
    )
    if not body.stream:
        return JsonResponse(await answer.completion())
    include_usage = body.stream_options is not None and bool(body.stream_options.include_usage)
    return EventStreamResponse(answer.events(include_usage))


def _ability_for(body: ChatRequest, modalities: set[Modality]) -> Ability:
    if body.audio and "audio" not in modalities:
        raise ApiError('`audio` has no effect unless `modalities` has "audio".', param="audio")
    if modalities >= {"audio", "image"}:
        raise ApiError("Ask for audio or for pictures, not both.", param="modalities")
    if "audio" in modalities:
        return "spoken chat"
    return "images" if "image" in modalities else "chat"


def _audio_format(body: ChatRequest) -> AudioFileFormat:
    requested = body.audio.format if body.audio else None
    if requested is None:
        return "pcm" if body.stream else "wav"
    return "pcm" if requested == "pcm16" else requested
