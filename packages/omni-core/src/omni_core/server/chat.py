"""Serves chat completions: text, recordings and pictures in, and text, speech or pictures out."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from omni_core.media.audio_writer import AudioFileFormat
from omni_core.options.request import RequestOptions
from omni_core.options.text import MAX_MESSAGES, TextOptions
from omni_core.options.transcribe import TranscribeOptions
from omni_core.server.abilities import Ability
from omni_core.server.bodies import (
    ANY_VALUE,
    NO_VALUE,
    ClosedObject,
    HarmlessValues,
    option_field,
)
from omni_core.server.chat_answer import ChatAnswer
from omni_core.server.errors import ApiError
from omni_core.server.messages import ChatMessage, read_chat
from omni_core.server.provenance import ProvenanceField
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.sampling_lists import options_of_stages
from omni_core.server.service import Served, keep_awake_for_request, needs
from omni_core.server.text_bodies import SHARED_FIELDS, TextBody, vet_text_options
from omni_core.server.usage import StreamOptions
from omni_core.server.voices import Voice, voice_options

router = APIRouter(dependencies=[needs("chat", "spoken chat", "images")])

Modality = Literal["text", "audio", "image"]


class AudioOutput(ClosedObject):
    """AudioOutput says in what voice and format an answer is spoken."""

    voice: Voice | None = None
    format: Literal["wav", "aac", "mp3", "flac", "opus", "pcm16"] | None = None


class ChatRequest(TextBody):
    """A ChatRequest has a chat, and says how its next turn is sampled and sent."""

    harmless_values: ClassVar[HarmlessValues] = {
        **SHARED_FIELDS,
        **dict.fromkeys(("metadata", "prediction"), ANY_VALUE),
        **dict.fromkeys(("web_search_options", "moderation", "voice", "ref_audio"), NO_VALUE),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "store": (False,),
        "partial_images": (0,),
        "verbosity": ("medium",),
    }
    remedies: ClassVar[Mapping[str, str]] = {
        "functions": "Give them as `tools`.",
        "function_call": "Use `tool_choice`.",
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    modalities: Annotated[list[Modality], Field(min_length=1)] | None = None
    audio: AudioOutput | None = None
    stream_options: StreamOptions | None = None
    n: int | None = option_field(RequestOptions, "n")
    max_tokens: int | None = option_field(TextOptions, "max_tokens")
    max_completion_tokens: int | None = option_field(TextOptions, "max_tokens")
    frequency_penalty: float | None = option_field(TextOptions, "frequency_penalty")
    presence_penalty: float | None = option_field(TextOptions, "presence_penalty")
    stop: str | list[str] | None = option_field(TextOptions, "stop")
    reasoning_effort: str | None = option_field(TextOptions, "reasoning_effort")
    tools: list[dict[str, Any]] | None = option_field(TextOptions, "tools")
    tool_choice: str | dict[str, Any] | None = option_field(TextOptions, "tool_choice")
    parallel_tool_calls: bool | None = option_field(TextOptions, "parallel_tool_calls")
    response_format: dict[str, Any] | None = option_field(TextOptions, "response_format")
    logit_bias: dict[str, float] | None = option_field(TextOptions, "logit_bias")
    logprobs: bool | None = option_field(TextOptions, "logprobs")
    top_logprobs: int | None = option_field(TextOptions, "top_logprobs")
    continue_final_message: bool | None = option_field(TextOptions, "continue_final_message")
    add_generation_prompt: bool | None = option_field(TextOptions, "add_generation_prompt")
    language: str | None = option_field(TranscribeOptions, "language")
    sampling_params_list: list[dict[str, Any]] | None = None
    provenance: ProvenanceField = None


@router.post("/v1/chat/completions")
async def create_chat_completion(service: Served, body: ChatRequest) -> Response:
    """Answers a chat with text, speech or pictures."""
    routes = service.model(body.model).routes
    usual_modality: Modality = "image" if "images" in routes and "chat" not in routes else "text"
    modalities = set(body.modalities or [usual_modality])
    ability = _ability_for(body, modalities)
    route = service.route(ability, body.model)
    # Its recordings are transcribed first, and a sleep must not come between that and the answer.
    keep_awake_for_request(route)
    n = body.n or 1
    service.check_limit("max_n", n, "n")
    options = body.options() | options_of_stages(route, body.sampling_params_list or ())
    seed = options.pop("seed", body.seed)
    options.pop("language", None)  # It is for the recordings, which are transcribed first.
    options = await vet_text_options(service, route, body, options)
    if "audio" in modalities:
        options |= voice_options(route, body.audio.voice if body.audio else None)
    chat = await read_chat(service, route, body.messages, body.language)
    options |= chat.options()
    stream = await service.prepare(
        route, chat.prompt, input=chat.picture, n=n, seed=seed, options=options
    )
    answer = ChatAnswer(
        stream,
        model=service.model(body.model, ability).name,
        n=n,
        has_logprobs=bool(options.get("logprobs")),
        has_text="text" in modalities,
        audio_format=_audio_format(body) if "audio" in modalities else None,
        notices=chat.notices,
        provenance_level=body.provenance,
    )
    if not body.stream:
        return JsonResponse(await answer.completion())
    return EventStreamResponse(answer.events(body.stream_options or StreamOptions()))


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
