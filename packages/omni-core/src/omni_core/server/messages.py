"""Turns a chat's messages into a prompt, the turns before it, and decoded media."""

import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from PIL.Image import Image
from pydantic import Field

from omni_core.api import Notice, Picture
from omni_core.runtime.result import Result
from omni_core.server import inputs
from omni_core.server.abilities import Route, perceives
from omni_core.server.bodies import Name, Part
from omni_core.server.errors import ApiError
from omni_core.server.service import Service
from omni_core.server.sounds import sound_seconds

MAX_RECORDINGS = 16
MAX_PICTURES = 16
MAX_KEPT_ANSWERS = 1024
KEPT_SECONDS = 3600
_EMPTY = "The last message has no words in it. Give some."
_EARLIER_MESSAGES = Notice(
    code="earlier_messages_ignored",
    message="This model reads only the last message. Put everything that it needs in that one.",
)


class TextPart(Part):
    type: Literal["text"]
    text: str


class ImageUrl(Part):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: ImageUrl


class InputAudio(Part):
    data: str
    format: Name | None = None  # The file's own header decides.


class AudioPart(Part):
    type: Literal["input_audio"]
    input_audio: InputAudio


class SpokenAnswer(Part):
    """An earlier answer, whole or by its id."""

    id: Name
    transcript: str | None = None
    data: str | None = None
    expires_at: int | None = None


Content = Annotated[TextPart | ImagePart | AudioPart, Field(discriminator="type")]


class Message(Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Content] | str | None = None
    name: Name | None = None
    audio: SpokenAnswer | None = None
    # The SDK's own messages, given back as they came, have these.
    refusal: None = None
    function_call: None = None
    parsed: None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None

    def parts(self) -> list[Content]:
        if isinstance(self.content, str):
            return [TextPart(type="text", text=self.content)]
        return self.content or []

    def turn(self, content: object) -> dict[str, Any]:
        """As a text stage reads it."""
        if self.audio and not content:
            content = SPOKEN.words(self.audio)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class SpokenAnswers:
    """The words of recent spoken answers, which a later request may name by id."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[int, str]] = OrderedDict()

    def keep(self, answer_id: str, transcript: str) -> int:
        """Returns when it expires."""
        self._kept[answer_id] = (expiry := int(time.time()) + KEPT_SECONDS), transcript
        while len(self._kept) > MAX_KEPT_ANSWERS:
            self._kept.popitem(last=False)
        return expiry

    def words(self, answer: SpokenAnswer) -> str:
        expiry, transcript = self._kept.get(answer.id, (0, ""))
        if answer.transcript is None and expiry < time.time():
            message = f"The audio {answer.id!r} has expired. Give its transcript as `content`."
            raise ApiError(message, param="messages")
        return transcript if answer.transcript is None else answer.transcript


SPOKEN = SpokenAnswers()


def new_audio_id() -> str:
    return f"audio_{secrets.token_hex(16)}"


@dataclass(frozen=True)
class Conversation:
    prompt: str | None
    history: list[dict[str, Any]]
    picture: Image | None
    notices: list[Notice] = field(default_factory=list)


async def conversation(
    service: Service, route: Route, messages: list[Message], hearing: dict[str, Any]
) -> Conversation:
    """Unless the model hears them, recordings become transcripts, with `hearing` as options."""
    if perceives(route):
        return await _perceived(service, messages, hearing)
    notices = []
    if route[0].info.is_diffusion:
        if messages[-1].role != "user" or any(m.role in ("system", "developer") for m in messages):
            raise ApiError(
                "This model reads only the last message, which must be the user's, and takes no "
                "system message. Put everything in that one.",
                param="messages",
            )
        if len(messages) > 1:
            notices.append(_EARLIER_MESSAGES)
        messages = messages[-1:]
    picture = await _picture(service, route, messages)
    transcripts = await _transcripts(service, route, messages, hearing)
    notices += [notice for transcript in transcripts for notice in transcript.notices]
    heard = (transcript.text or "" for transcript in transcripts)
    turns = []
    for message in messages:
        parts = [own for own in message.parts() if not isinstance(own, ImagePart)]
        texts = [own.text if isinstance(own, TextPart) else next(heard) for own in parts]
        turns.append(message.turn("\n".join(texts)))
    last = turns[-1]
    if route[0].info.is_diffusion:
        return Conversation(last["content"] or None, [], picture, notices)
    if last["role"] == "user" and not last["content"].strip() and picture is None:
        raise ApiError(_EMPTY, param="messages")
    if last["role"] == "user" and "name" not in last:  # Any stage can read a prompt.
        return Conversation(last["content"], turns[:-1], picture, notices)
    return Conversation(None, turns, picture, notices)


async def _perceived(
    service: Service, messages: list[Message], hearing: dict[str, Any]
) -> Conversation:
    """Each picture and recording stays in its place, as a PIL image or bytes."""
    if hearing:
        raise ApiError("This model takes no `language`. Leave it out.", param="language")
    pictures = [part for own in messages for part in own.parts() if isinstance(part, ImagePart)]
    if len(pictures) > MAX_PICTURES:
        raise ApiError(f"Give {MAX_PICTURES} pictures at most.", param="messages")
    if any(part.image_url.detail == "low" for part in pictures):
        raise ApiError('`detail` cannot be "low". Send a smaller picture.', param="messages")
    last = messages[-1]
    if last.role == "user" and all(p.type == "text" and not p.text.strip() for p in last.parts()):
        raise ApiError(_EMPTY, param="messages")
    recordings = iter(await _recordings(service, messages))

    async def decoded(part: Content) -> dict[str, Any]:
        if isinstance(part, ImagePart):
            picture = await inputs.picture(service, part.image_url.url, "image_url")
            return {"type": part.type, part.type: {"url": picture}}
        if isinstance(part, AudioPart):
            return {"type": part.type, part.type: {"data": next(recordings)}}
        return part.model_dump()

    turns = [own.turn([await decoded(part) for part in own.parts()]) for own in messages]
    return Conversation(None, turns, None)


async def _picture(service: Service, route: Route, messages: list[Message]) -> Image | None:
    found = [part for own in messages for part in own.parts() if isinstance(part, ImagePart)]
    if not found:
        return None
    if not issubclass(Picture, route[0].info.takes):
        raise ApiError("This model reads no pictures. Leave them out.", param="messages")
    if len(found) > 1 or found[0] not in messages[-1].parts():
        raise ApiError("Give one picture at most, in the last message.", param="messages")
    return await inputs.picture(service, found[0].image_url.url, "image_url")


async def _transcripts(
    service: Service, chat: Route, messages: list[Message], options: dict[str, Any]
) -> list[Result]:
    if not any(isinstance(part, AudioPart) for own in messages for part in own.parts()):
        if options:
            raise ApiError("`language` is for `input_audio`, and there is none. Leave it out.")
        return []
    route = service.transcriber_for(chat)
    recordings = await _recordings(service, messages)
    flights = [await service.prepare(route, input=own, options=options) for own in recordings]
    return [await flight.result() for flight in flights]


async def _recordings(service: Service, messages: list[Message]) -> list[bytes]:
    found = [part for own in messages for part in own.parts() if isinstance(part, AudioPart)]
    if len(found) > MAX_RECORDINGS:
        raise ApiError(f"Give {MAX_RECORDINGS} recordings at most.", param="messages")
    recordings, seconds = [], 0.0
    for data in (part.input_audio.data for part in found):
        if ":" in data[:8]:
            recordings.append(await inputs.media_bytes(service, data, "input_audio"))
        else:
            recordings.append(await inputs.from_base64(data, "input_audio"))
        seconds += await sound_seconds(service, recordings[-1], "input_audio")
        service.check_limit("max_audio_seconds", seconds, "input_audio")
    return recordings
