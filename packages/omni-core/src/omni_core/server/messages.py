"""Turns a chat's messages into a prompt, the turns before it, and decoded media."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from cachetools import FIFOCache
from PIL.Image import Image
from pydantic import Field, model_validator

from omni_core.api import Notice, Picture
from omni_core.media.images import shrink_image
from omni_core.runtime.result import Result
from omni_core.server import inputs
from omni_core.server.abilities import Route, reads_media_in_messages
from omni_core.server.bodies import ClosedObject, Name
from omni_core.server.errors import ApiError
from omni_core.server.service import Service
from omni_core.server.sounds import sound_seconds

MAX_RECORDINGS = 16
MAX_PICTURES = 16
"""The most pictures in a chat, for a model that reads them in its messages."""
LOW_DETAIL_PIXELS = 512 * 512
"""What a picture with `detail: "low"` is scaled down to."""
MAX_KEPT_ANSWERS = 1024
KEPT_SECONDS = 3600
"""How long a spoken answer may be named by its id."""
_EMPTY_MESSAGE = "The last message has no words in it. Give some."
_EARLIER_MESSAGES = Notice(
    code="earlier_messages_ignored",
    message="This model reads only the last message. Put everything that it needs in that one.",
)


Detail = Literal["auto", "low", "high", "original"]


class MessagePart(ClosedObject):
    """A MessagePart is a piece of a message's content."""

    prompt_cache_breakpoint: dict[str, Any] | None = None  # Every prefix is cached.


class TextPart(MessagePart):
    """A TextPart is text in a message."""

    type: Literal["text"]
    text: str


class RefusalPart(MessagePart):
    """A RefusalPart is what another server's model said when it would not answer."""

    type: Literal["refusal"]
    refusal: str


class ImageUrl(ClosedObject):
    """An ImageUrl locates a picture, as a data URI or a URL."""

    url: str
    detail: Detail | None = None


class ImagePart(MessagePart):
    """An ImagePart is a picture in a message."""

    type: Literal["image_url"]
    image_url: ImageUrl


class InputAudio(ClosedObject):
    """InputAudio is a recording, as base64, a data URI or a URL."""

    data: str
    format: Name | None = None  # The file's own header decides.


class AudioPart(MessagePart):
    """An AudioPart is a recording in a message."""

    type: Literal["input_audio"]
    input_audio: InputAudio


class AudioUrl(ClosedObject):
    """An AudioUrl locates a recording, as a data URI or a URL."""

    url: str


class AudioUrlPart(MessagePart):
    """An AudioUrlPart is a recording in a message, as vLLM's clients send it."""

    type: Literal["audio_url"]
    audio_url: AudioUrl


class CalledFunction(ClosedObject):
    """A CalledFunction is the name and the arguments of an earlier tool call."""

    name: Name
    arguments: str
    parsed_arguments: Any = None  # The SDK adds its own reading of `arguments`.


class EarlierToolCall(ClosedObject):
    """An EarlierToolCall is a call that the assistant made in an earlier turn."""

    id: Name
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None  # A call that was joined from a stream still has it.

    def for_stage(self) -> dict[str, Any]:
        """Returns the call as a text stage reads it."""
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"id": self.id, "type": "function", "function": function}


class SpokenAnswer(ClosedObject):
    """A SpokenAnswer is an earlier answer's audio, given back whole or by its id."""

    id: Name
    transcript: str | None = None
    data: str | None = None
    expires_at: int | None = None


Content = TextPart | ImagePart | AudioPart
_SentContent = Annotated[Content | AudioUrlPart | RefusalPart, Field(discriminator="type")]
_PartT = TypeVar("_PartT", bound=MessagePart)


class ChatMessage(ClosedObject):
    """A ChatMessage is one turn of a chat, as OpenAI's clients send it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_SentContent] | str | None = None
    name: Name | None = None
    audio: SpokenAnswer | None = None
    tool_calls: list[EarlierToolCall] | None = None
    tool_call_id: Name | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """Servers and clients are split between these two names, so an answer has both."""
    refusal: str | None = None
    prompt_cache_breakpoint: dict[str, Any] | None = None
    # The SDK's own messages, given back as they came, have these.
    function_call: None = None
    parsed: Any = None
    annotations: list[Any] | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError(
                'A message needs a `tool_call_id` if its role is "tool", and only then'
            )
        for name in ("tool_calls", "reasoning_content", "reasoning"):
            if self.role != "assistant" and getattr(self, name):
                raise ValueError(f"Only the assistant's messages may have `{name}`")
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise ValueError("`reasoning` and `reasoning_content` differ. Give only one of them")
        return self

    def parts(self) -> list[Content]:
        """Returns the content as a list with one spelling for each medium, however it came."""
        if isinstance(self.content, list):
            return [_usual_spelling(part) for part in self.content]
        text = self.refusal if self.content is None else self.content
        return [] if text is None else [TextPart(type="text", text=text)]

    def as_turn(self, content: object) -> dict[str, Any]:
        """Returns the message as a text stage reads it, with this content in place of its own."""
        if self.audio and not content:
            content = SPOKEN_ANSWERS.transcript_of(self.audio)
        turn = {"role": "system" if self.role == "developer" else self.role, "content": content}
        if self.name:
            turn["name"] = self.name
        if self.tool_calls:
            turn["tool_calls"] = [call.for_stage() for call in self.tool_calls]
        if self.tool_call_id is not None:
            turn["tool_call_id"] = self.tool_call_id
        if reasoning := self.reasoning_content or self.reasoning:
            turn["reasoning_content"] = reasoning
        return turn


def _usual_spelling(part: Content | AudioUrlPart | RefusalPart) -> Content:
    if isinstance(part, AudioUrlPart):
        return AudioPart(type="input_audio", input_audio=InputAudio(data=part.audio_url.url))
    if isinstance(part, RefusalPart):
        return TextPart(type="text", text=part.refusal)
    return part


class SpokenAnswers:
    """SpokenAnswers keeps the words of recent spoken answers, which a request may name by id."""

    def __init__(self) -> None:
        # The oldest goes first, however recently it was read, so that the last ones are all kept.
        self._answers: FIFOCache[str, tuple[int, str]] = FIFOCache(MAX_KEPT_ANSWERS)

    def keep(self, answer_id: str, transcript: str) -> int:
        """Keeps an answer's words, and returns the Unix time at which they expire."""
        expires_at = int(time.time()) + KEPT_SECONDS
        self._answers[answer_id] = (expires_at, transcript)
        return expires_at

    def transcript_of(self, answer: SpokenAnswer) -> str:
        """Returns an earlier answer's words: those that the client sent, or else those kept."""
        if answer.transcript is not None:
            return answer.transcript
        expires_at, transcript = self._answers.get(answer.id, (0, ""))
        if expires_at < time.time():
            message = f"The audio {answer.id!r} has expired. Give its transcript as `content`."
            raise ApiError(message, param="messages")
        return transcript


SPOKEN_ANSWERS = SpokenAnswers()


def new_audio_id() -> str:
    """Returns an id for a spoken answer, which no other client can guess."""
    return f"audio_{secrets.token_hex(16)}"


@dataclass(frozen=True)
class ChatInput:
    """A ChatInput is a chat in the terms of a request to the stages."""

    prompt: str | None
    history: list[dict[str, Any]]
    """The `messages` option: the turns before the prompt, or all of them if there is no prompt."""
    picture: Image | None
    notices: list[Notice] = field(default_factory=list)

    def options(self) -> dict[str, Any]:
        """Returns the option that carries the history, or nothing if there is none."""
        return {"messages": self.history} if self.history else {}


async def read_chat(
    service: Service, route: Route, messages: list[ChatMessage], language: str | None
) -> ChatInput:
    """Turns a chat into a route's input.

    Unless the model hears recordings itself, they are transcribed, in `language` if it is given.
    """
    if reads_media_in_messages(route) or (_sees(route) and _parts_of(messages, ImagePart)):
        return await _with_media_in_place(service, route, messages, language)
    notices = []
    reads_only_last_message = route[0].info.is_diffusion
    if reads_only_last_message:
        _check_single_prompt(messages)
        if len(messages) > 1:
            notices.append(_EARLIER_MESSAGES)
        messages = messages[-1:]
    picture = await _input_picture(service, route, messages)
    transcripts = await _transcribe(service, route, messages, language)
    for transcript in transcripts:
        notices += transcript.notices
    turns = _as_text_turns(messages, transcripts)
    last = turns[-1]
    if reads_only_last_message:
        return ChatInput(last["content"] or None, [], picture, notices)
    if last["role"] == "user" and not last["content"].strip() and picture is None:
        raise ApiError(_EMPTY_MESSAGE, param="messages")
    if last["role"] == "user" and "name" not in last:  # Any stage can read a prompt.
        return ChatInput(last["content"], turns[:-1], picture, notices)
    return ChatInput(None, turns, picture, notices)


def _sees(route: Route) -> bool:
    info = route[0].info
    return Picture in info.takes and "messages" in (info.options or ())


def _check_single_prompt(messages: list[ChatMessage]) -> None:
    has_system_message = any(message.role in ("system", "developer") for message in messages)
    if messages[-1].role != "user" or has_system_message:
        raise ApiError(
            "This model reads only the last message, which must be the user's, and takes no "
            "system message. Put everything in that one.",
            param="messages",
        )


def _as_text_turns(messages: list[ChatMessage], transcripts: list[Result]) -> list[dict[str, Any]]:
    """Returns the turns with each recording replaced by its transcript, and without pictures."""
    remaining = iter(transcripts)
    turns = []
    for message in messages:
        texts = []
        for part in message.parts():
            if isinstance(part, TextPart):
                texts.append(part.text)
            elif isinstance(part, AudioPart):
                texts.append(next(remaining).text or "")
        turns.append(message.as_turn("\n".join(texts)))
    return turns


def _parts_of(messages: list[ChatMessage], part_class: type[_PartT]) -> list[_PartT]:
    parts: list[_PartT] = []
    for message in messages:
        parts += [part for part in message.parts() if isinstance(part, part_class)]
    return parts


async def _with_media_in_place(
    service: Service, route: Route, messages: list[ChatMessage], language: str | None
) -> ChatInput:
    """Keeps each picture in its place in the turns as a PIL image, and so too each recording."""
    if len(_parts_of(messages, ImagePart)) > MAX_PICTURES:
        raise ApiError(f"Give {MAX_PICTURES} pictures at most.", param="messages")
    last = messages[-1]
    is_blank = all(isinstance(part, TextPart) and not part.text.strip() for part in last.parts())
    if last.role == "user" and is_blank:
        raise ApiError(_EMPTY_MESSAGE, param="messages")
    recordings, notices = await _recording_parts(service, route, messages, language)

    async def decode(part: Content) -> dict[str, Any]:
        if isinstance(part, ImagePart):
            picture = await _picture_in_detail(service, part.image_url)
            return {"type": "image_url", "image_url": {"url": picture}}
        if isinstance(part, AudioPart):
            return recordings.pop(0)
        return {"type": "text", "text": part.text}

    turns = []
    for message in messages:
        content = [await decode(part) for part in message.parts()]
        turns.append(message.as_turn(content))
    return ChatInput(None, turns, None, notices)


async def _recording_parts(
    service: Service, route: Route, messages: list[ChatMessage], language: str | None
) -> tuple[list[dict[str, Any]], list[Notice]]:
    """Returns a part for each recording: its bytes if the model hears, and else its words."""
    if reads_media_in_messages(route):
        if language is not None:
            raise ApiError("This model takes no `language`. Leave it out.", param="language")
        recordings = await _recordings(service, messages)
        return [{"type": "input_audio", "input_audio": {"data": data}} for data in recordings], []
    transcripts = await _transcribe(service, route, messages, language)
    notices = [notice for transcript in transcripts for notice in transcript.notices]
    return [{"type": "text", "text": each.text or ""} for each in transcripts], notices


async def _picture_in_detail(service: Service, source: ImageUrl) -> Image:
    picture = await inputs.picture(service, source.url, "image_url")
    if source.detail == "low" and picture.width * picture.height > LOW_DETAIL_PIXELS:
        return await asyncio.to_thread(shrink_image, picture, LOW_DETAIL_PIXELS)
    return picture


async def _input_picture(
    service: Service, route: Route, messages: list[ChatMessage]
) -> Image | None:
    pictures = _parts_of(messages, ImagePart)
    if not pictures:
        return None
    if not issubclass(Picture, route[0].info.takes):
        raise ApiError("This model reads no pictures. Leave them out.", param="messages")
    if len(pictures) > 1 or pictures[0] not in messages[-1].parts():
        raise ApiError("Give one picture at most, in the last message.", param="messages")
    return await inputs.picture(service, pictures[0].image_url.url, "image_url")


async def _transcribe(
    service: Service, chat_route: Route, messages: list[ChatMessage], language: str | None
) -> list[Result]:
    """Returns the transcript of each recording in the chat, in order."""
    if not _parts_of(messages, AudioPart):
        if language is not None:
            raise ApiError("`language` is for `input_audio`, and there is none. Leave it out.")
        return []
    route = service.transcriber_for(chat_route)
    streams = [
        await service.prepare(route, input=recording, options={"language": language})
        for recording in await _recordings(service, messages)
    ]
    return [await stream.result() for stream in streams]


async def _recordings(service: Service, messages: list[ChatMessage]) -> list[bytes]:
    """Returns the chat's recordings, which together must fit in --max-audio-seconds."""
    parts = _parts_of(messages, AudioPart)
    if len(parts) > MAX_RECORDINGS:
        raise ApiError(f"Give {MAX_RECORDINGS} recordings at most.", param="messages")
    recordings = []
    seconds = 0.0
    for part in parts:
        data = part.input_audio.data
        has_scheme = ":" in data[:8]  # Base64 has no colon.
        if has_scheme:
            recording = await inputs.media_bytes(service, data, "input_audio")
        else:
            recording = await inputs.from_base64(data, "input_audio")
        seconds += await sound_seconds(service, recording, "input_audio")
        service.check_limit("max_audio_seconds", seconds, "input_audio")
        recordings.append(recording)
    return recordings
