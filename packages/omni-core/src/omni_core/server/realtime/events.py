"""Declares the events that a client may send.

A field for a feature that omni lacks is accepted only with a value that asks for nothing.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.server.bodies import ClosedObject, Name
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.voices import Voice

MAX_EVENT_ID = 512

_NULLABLE = ("turn_detection", "transcription", "language", "prompt")
_REPLACED_WHOLE = ("format", "voice")
_MAX_MERGE_DEPTH = 5


def _only(*values: object) -> BeforeValidator:
    """Returns a validator that accepts only these values, and names them in its error."""

    def check(value: object) -> object:
        if value not in values:
            remedy = " or ".join(map(json.dumps, values))
            raise ValueError(f"{value!r:.80} is not available on this server. Give {remedy}")
        return value

    return BeforeValidator(check)


PromptText = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
Milliseconds = Annotated[int, Field(ge=0, le=10_000)]
Absent = Annotated[None, _only(None)]
Empty = Annotated[list[Any] | None, _only([], None)]
Modalities = Annotated[list[Literal["text", "audio"]], Field(min_length=1, max_length=2)]
TokenLimit = Annotated[int, Field(ge=1, le=2**31)] | Literal["inf"]


class AudioFormat(ClosedObject):
    """An AudioFormat names the encoding of audio on the socket. Each has one rate."""

    type: Annotated[str, _only("audio/pcm", "audio/pcmu", "audio/pcma")] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        rate = FORMATS[self.type].rate
        if self.rate not in (None, rate):
            raise ValueError(f"The `rate` of {self.type} is {rate}. Resample to that")
        self.rate = rate
        return self


class TurnDetection(ClosedObject):
    """TurnDetection says how the server finds the start and end of the user's speech."""

    type: Annotated[str, _only("server_vad")] = "server_vad"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: Absent = None


class Transcription(ClosedObject):
    """Transcription asks for the user's turns as text, and says how to transcribe them."""

    model: Name | None = None
    language: Name | None = None
    prompt: PromptText | None = None


class InputSettings(ClosedObject):
    """InputSettings describe the user's audio, and what is done with it."""

    format: AudioFormat = AudioFormat()
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = None
    noise_reduction: Absent = None


class OutputSettings(ClosedObject):
    """OutputSettings describe the model's speech."""

    format: AudioFormat = AudioFormat()
    voice: Voice | None = None
    speed: Annotated[float, Field(gt=0)] = 1.0


class AudioSettings(ClosedObject):
    """AudioSettings hold the settings for both directions."""

    input: InputSettings = InputSettings()
    output: OutputSettings = OutputSettings()


class _ResponseSettings(ClosedObject):
    instructions: PromptText = ""
    output_modalities: Modalities = Field(default=["text"])
    max_output_tokens: TokenLimit = "inf"
    tools: Empty = Field(default=[])
    tool_choice: Annotated[str, _only("auto", "none")] = "auto"
    prompt: Absent = None


class SessionSettings(_ResponseSettings):
    """SessionSettings are everything that `session.update` can change."""

    type: Annotated[str, _only("realtime")] = "realtime"
    model: Name | None = None
    audio: AudioSettings = AudioSettings()
    truncation: Annotated[str, _only("auto")] = "auto"
    include: Empty = None
    tracing: Absent = None

    @property
    def speaks(self) -> bool:
        """Says whether answers are spoken."""
        return "audio" in self.output_modalities

    def updated(self, changes: Mapping[str, Any]) -> "SessionSettings":
        """Returns a validated copy with these changes merged in."""
        fields = merged(self.model_dump(), changes)
        return _SessionEnvelope.model_validate({"session": fields}).session


class _SessionEnvelope(ClosedObject):
    """Makes a validation error name its field as the client did, from `session` down."""

    session: SessionSettings


class _ResponseAudio(ClosedObject):
    output: OutputSettings = OutputSettings()


class ResponseOverrides(_ResponseSettings):
    """ResponseOverrides replace the session's settings for one response."""

    audio: _ResponseAudio = _ResponseAudio()
    conversation: Annotated[str, _only("auto")] = "auto"
    input: Absent = None
    metadata: (
        Annotated[dict[Name, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None
    ) = None


class ItemContent(ClosedObject):
    """ItemContent is one part of a message: text, or base64 audio."""

    type: Annotated[str, _only("input_text", "input_audio", "output_text", "output_audio")]
    text: PromptText | None = None
    transcript: PromptText | None = None
    audio: str | None = None


class ItemMessage(ClosedObject):
    """An ItemMessage is a message that a client adds to the conversation."""

    type: Annotated[str, _only("message")]
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ItemContent], Field(min_length=1, max_length=64)]
    id: Name | None = None
    object: Literal["realtime.item"] | None = None
    status: Literal["completed", "incomplete", "in_progress"] | None = None


class ClientEvent(ClosedObject):
    """A ClientEvent has the fields that all of a client's events share."""

    type: str
    event_id: Annotated[str, Field(max_length=MAX_EVENT_ID)] | None = None


class SessionUpdate(ClientEvent):
    """A SessionUpdate changes some of the session's settings."""

    session: dict[str, Any]


class AudioAppend(ClientEvent):
    """An AudioAppend adds base64 audio to the input buffer."""

    audio: str


class ItemCreate(ClientEvent):
    """An ItemCreate inserts a message into the conversation."""

    item: ItemMessage
    previous_item_id: Name | None = None


class ItemEvent(ClientEvent):
    """An ItemEvent retrieves or deletes one item."""

    item_id: Name


class ItemTruncate(ItemEvent):
    """An ItemTruncate says how much of an answer's audio the user heard."""

    content_index: Annotated[int, _only(0)]
    audio_end_ms: Annotated[int, Field(ge=0)]


class ResponseCreate(ClientEvent):
    """A ResponseCreate asks the model to answer now."""

    response: ResponseOverrides = ResponseOverrides()


class ResponseCancel(ClientEvent):
    """A ResponseCancel stops the response in progress."""

    response_id: Name | None = None


def merged(old: Mapping[str, Any], new: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Returns `old` with `new` merged into it, at every level.

    A null counts as left out, except where it turns something off.
    """
    result = dict(old)
    for key, value in new.items():
        if isinstance(value, dict) and depth < _MAX_MERGE_DEPTH:
            is_replaced = key in _REPLACED_WHOLE or not isinstance(old.get(key), dict)
            result[key] = merged({} if is_replaced else old[key], value, depth + 1)
        elif value is not None or key in _NULLABLE:
            result[key] = value
    return result
