"""Chat completions: text, recordings and a picture in; text, speech or pictures out."""

import asyncio
import base64
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from PIL.Image import Image
from pydantic import Field

from omni_core.api import Audio, Chunk, Notice, Picture, Text
from omni_core.media.audio_writer import Encoder, encode_audio
from omni_core.media.images import encode_image
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.runtime.result import joined
from omni_core.server.abilities import Ability, Route
from omni_core.server.bodies import HINT, Body, Count, Name, Part, Seed
from omni_core.server.cache_salt import cache_salt_option
from omni_core.server.diffusion_options import diffusion_options
from omni_core.server.errors import ApiError
from omni_core.server.messages import SPOKEN, Message, conversation, new_audio_id
from omni_core.server.notices import SPEECH_TRUNCATED, notices_field
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.service import Served, Service, needs
from omni_core.server.voices import Voice, voice_options
from omni_core.stages.text.options import MAX_MESSAGES

router = APIRouter(dependencies=[needs("chat", "spoken chat", "images")])

_SAMPLING = {"max_tokens", "max_completion_tokens", "temperature", "top_p", "stop"}
_SAMPLING |= {"frequency_penalty", "presence_penalty", "reasoning_effort"}


class AudioOutput(Part):
    voice: Voice | None = None
    format: Literal["wav", "aac", "mp3", "flac", "opus", "pcm16"] | None = None


class StreamOptions(Part):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatRequest(Body):
    idle: ClassVar = {
        **dict.fromkeys(("metadata", "service_tier", "prediction", "prompt_cache_retention"), HINT),
        **dict.fromkeys(("prompt_cache_options", "parallel_tool_calls"), HINT),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("store", "logprobs", "top_logprobs"), (False,)),
        **dict.fromkeys(("web_search_options", "moderation", "voice", "ref_audio"), ()),
        "logit_bias": ({},),
        "response_format": ({"type": "text"},),
        "verbosity": ("medium",),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    modalities: Annotated[list[Literal["text", "audio", "image"]], Field(min_length=1)] | None = (
        None
    )
    audio: AudioOutput | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    seed: Seed | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    stop: str | list[str] | None = None
    reasoning_effort: Name | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None


@router.post("/v1/chat/completions")
async def create_chat_completion(service: Served, body: ChatRequest) -> Response:
    modalities = body.modalities or [
        "text" if "chat" in service.model(body.model).routes else "image"
    ]
    route, n = service.route(_ability(body, set(modalities)), body.model), body.n or 1
    service.check_limit("max_n", n, "n")
    options = body.extras() | body.model_dump(include=_SAMPLING, exclude_none=True)
    hearing = {name: options.pop(name) for name in options.keys() & {"language"}}
    if body.reasoning_effort == "none" and not any(pool.info.makes is Text for pool in route):
        del options["reasoning_effort"]  # A picture model does no reasoning.
    options = await _vetted(service, route, options) | cache_salt_option(route, body)
    if "audio" in modalities:
        options |= voice_options(route, body.audio.voice if body.audio else None)
    said = await conversation(service, route, body.messages, hearing)
    options |= {"messages": said.history} if said.history else {}
    flight = await service.prepare(
        route, said.prompt, input=said.picture, n=n, seed=body.seed, options=options
    )
    answer = _Answer(service, body, flight, "text" in modalities, "audio" in modalities)
    answer.notices += said.notices
    return (
        EventStreamResponse(answer.events()) if body.stream else JsonResponse(await answer.whole())
    )


def _ability(body: ChatRequest, modalities: set[Any]) -> Ability:
    if body.audio and "audio" not in modalities:
        raise ApiError('`audio` has no effect unless `modalities` has "audio".', param="audio")
    if modalities >= {"audio", "image"}:
        raise ApiError("Ask for audio or for pictures, not both.", param="modalities")
    return "spoken chat" if "audio" in modalities else "images" if "image" in modalities else "chat"


async def _vetted(service: Service, route: Route, options: dict[str, Any]) -> dict[str, Any]:
    """A diffusion stage takes whichever options no other stage names."""
    rest = [p for p in route if not p.info.is_diffusion and p.info.makes is not Picture]
    if len(rest) == len(route):
        return options
    named = {name for pool in rest for name in pool.info.options or ()}
    others = {name: value for name, value in options.items() if name not in named}
    vetted = await diffusion_options(service, route, others)
    return {name: value for name, value in options.items() if name in named} | vetted


class _Answer:
    def __init__(
        self,
        service: Service,
        body: ChatRequest,
        flight: AsyncRequestStream,
        writes: bool,
        speaks: bool,
    ) -> None:
        self._flight, self._samples = flight, range(body.n or 1)
        self._writes, self._speaks = writes, speaks
        self._counts = bool(body.stream_options and body.stream_options.include_usage)
        asked = (body.audio and body.audio.format) or ("pcm16" if body.stream else "wav")
        self._format: Any = asked.removesuffix("16")
        self._texts: defaultdict[int, list[Text]] = defaultdict(list)
        self.notices: list[Notice] = []
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.model(body.model).name,
            "seed": flight.seed,
        }

    async def whole(self) -> dict[str, Any]:
        media: defaultdict[int, list[Chunk]] = defaultdict(list)
        with self._flight as flight:
            async for chunk in flight:
                if isinstance(chunk, Text):
                    self._texts[chunk.sample].append(chunk)
                elif isinstance(chunk, Audio | Picture):
                    media[chunk.sample].append(chunk)
                elif isinstance(chunk, Notice):
                    self.notices.append(chunk)
        choices = [
            self._choice(sample, self._reason(sample), message=await self._message(sample, own))
            for sample, own in ((sample, media[sample]) for sample in self._samples)
        ]
        answer = {**self._head, "object": "chat.completion", "choices": choices}
        return answer | self._usage() | notices_field(self.notices)

    async def _message(self, sample: int, media: list[Chunk]) -> dict[str, Any]:
        text = self._text(sample)
        message: dict[str, Any] = {"role": "assistant", "content": text if self._writes else None}
        if parts := [await _image_part(own.image) for own in media if isinstance(own, Picture)]:
            message["content"] = [{"type": "text", "text": text}] * bool(message["content"]) + parts
        if self._speaks and (sounds := [own for own in media if isinstance(own, Audio)]):
            data = await asyncio.to_thread(
                lambda: _base64(encode_audio(joined(sounds), self._format))
            )
            expiry = SPOKEN.keep(name := new_audio_id(), text)
            message["audio"] = {"id": name, "data": data, "transcript": text, "expires_at": expiry}
        return message

    async def events(self) -> AsyncGenerator[object, None]:
        names = [new_audio_id() for _ in self._samples if self._speaks]
        encoders = [Encoder(self._format) for _ in names]
        has_begun = False
        with self._flight as flight:
            async for chunk in flight:
                if not has_begun:
                    has_begun = True
                    for sample in self._samples:
                        audio = {"audio": {"id": names[sample]}} if names else {}
                        yield self._event(sample, {"role": "assistant", **audio})
                if isinstance(chunk, Notice):
                    self.notices.append(chunk)
                elif isinstance(chunk, Text | Audio | Picture) and (
                    delta := await self._delta(chunk, encoders)
                ):
                    yield self._event(chunk.sample, delta)
        for sample in self._samples:
            if self._speaks:
                if rest := await asyncio.to_thread(encoders[sample].finish):
                    yield self._event(sample, {"audio": {"data": _base64(rest)}})
                expiry = SPOKEN.keep(names[sample], self._text(sample))
                yield self._event(sample, {"audio": {"expires_at": expiry}})
        endings = [self._event(sample, {}, self._reason(sample)) for sample in self._samples]
        if self._counts:
            endings.append({**self._event(0, {}), "choices": [], **self._usage()})
        endings[-1] |= notices_field(self.notices)
        for ending in endings:
            yield ending
        yield "[DONE]"

    async def _delta(
        self, chunk: Text | Audio | Picture, encoders: list[Encoder]
    ) -> dict[str, Any]:
        if isinstance(chunk, Picture):
            return {"content": [await _image_part(chunk.image)]}
        if isinstance(chunk, Audio):
            data = await asyncio.to_thread(encoders[chunk.sample].feed, chunk) if encoders else b""
            return {"audio": {"data": _base64(data)}} if data else {}
        self._texts[chunk.sample].append(chunk)
        delta: dict[str, Any] = {"content": chunk.text} if self._writes else {}
        delta |= {"audio": {"transcript": chunk.text}} if self._speaks else {}
        return delta if chunk.text else {}

    def _event(self, sample: int, delta: object, reason: str | None = None) -> dict[str, Any]:
        choices = [self._choice(sample, reason, delta=delta)]
        return {**self._head, "object": "chat.completion.chunk", "choices": choices}

    def _choice(self, sample: int, reason: str | None, **content: object) -> dict[str, Any]:
        return {"index": sample, **content, "finish_reason": reason, "logprobs": None}

    def _text(self, sample: int) -> str:
        return "".join(piece.text for piece in self._texts[sample])

    def _reason(self, sample: int) -> str:
        for notice in self.notices:
            if notice.code == SPEECH_TRUNCATED and notice.sample in (None, sample):
                return "length"
        pieces = self._texts[sample]
        return (pieces[-1].finish_reason if pieces else None) or "stop"

    def _usage(self) -> dict[str, Any]:
        last = self._texts[0][-1] if self._texts[0] else Text(sample=0, text="")
        made = sum(len(piece.tokens) for pieces in self._texts.values() for piece in pieces)
        counts = {"prompt_tokens": last.prompt_tokens, "completion_tokens": made}
        details = {"prompt_tokens_details": {"cached_tokens": last.cached_tokens}}
        return {"usage": {**counts, "total_tokens": sum(counts.values()), **details}}


async def _image_part(image: Image) -> dict[str, Any]:
    data = await asyncio.to_thread(lambda: _base64(encode_image(image)))
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
