"""Declares the events that a client may send.

A field for a feature that omni lacks is accepted only with a value that asks for nothing.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.options.text import MAX_TOOLS
from omni_core.server.bodies import ClosedObject, Name
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.voices import Voice

MAX_EVENT_ID = 512

_NULLABLE = ("turn_detection", "transcription", "language", "prompt", "reasoning")
_REPLACED_WHOLE = ("format", "voice", "tool_choice")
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
Ignored = Annotated[None, BeforeValidator(lambda _: None)]
"""A hint that cannot change the result. The session shows it as null."""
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
    delay: Ignored = None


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


class LiveTool(ClosedObject):
    """A LiveTool describes a function that the model may call."""

    type: Annotated[str, _only("function")] = "function"
    name: Name
    description: PromptText | None = None
    parameters: dict[str, JsonValue] | None = None


class LiveToolChoice(ClosedObject):
    """A LiveToolChoice names the one function that the model must call."""

    type: Annotated[str, _only("function")] = "function"
    name: Name


class LiveReasoning(ClosedObject):
    """LiveReasoning says how much the model reasons before it answers."""

    effort: Name | None = None


class _ResponseSettings(ClosedObject):
    instructions: PromptText = ""
    output_modalities: Modalities = Field(default=["text"])
    max_output_tokens: TokenLimit = "inf"
    tools: list[LiveTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | LiveToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: LiveReasoning | None = None
    prompt: Absent = None

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _read_choice(cls, choice: object) -> object:
        """Checks only the form that was given, so that an error names the client's own field."""
        if isinstance(choice, dict):
            return LiveToolChoice.model_validate(choice)
        if choice not in ("auto", "none", "required"):
            raise ValueError('Give "auto", "none", "required" or {"type": "function", "name": ...}')
        return choice


class SessionSettings(_ResponseSettings):
    """SessionSettings are everything that `session.update` can change."""

    type: Annotated[str, _only("realtime")] = "realtime"
    model: Name | None = None
    audio: AudioSettings = AudioSettings()
    truncation: Annotated[str, _only("auto")] = "auto"
    include: Empty = None
    tracing: Ignored = None

    @property
    def speaks(self) -> bool:
        """Says whether answers are spoken."""
        return "audio" in self.output_modalities

    @property
    def may_call(self) -> bool:
        """Says whether an answer may call a function."""
        return bool(self.tools) and self.tool_choice != "none"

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


class _ClientItem(ClosedObject):
    id: Name | None = None
    object: Literal["realtime.item"] | None = None
    status: Literal["completed", "incomplete", "in_progress"] | None = None


class ItemMessage(_ClientItem):
    """An ItemMessage is a message that a client adds to the conversation."""

    type: Annotated[str, _only("message", "function_call", "function_call_output")]
    """An item of an unknown type is checked as a message, so this error lists every type."""
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ItemContent], Field(min_length=1, max_length=64)]


class ItemCall(_ClientItem):
    """An ItemCall is an earlier call of a function, which a client adds to restore a history."""

    type: Literal["function_call"]
    name: Annotated[Name, Field(min_length=1)]
    arguments: PromptText
    call_id: Name | None = None


class ItemCallOutput(_ClientItem):
    """An ItemCallOutput gives the model the result of one of its calls."""

    type: Literal["function_call_output"]
    call_id: Name
    output: PromptText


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
    """An ItemCreate inserts an item into the conversation."""

    item: ItemMessage | ItemCall | ItemCallOutput
    previous_item_id: Name | None = None

    @field_validator("item", mode="plain")
    @classmethod
    def _read_item(cls, item: object) -> object:
        """Checks only the type that was given, so that an error names the client's own field."""
        match item:
            case {"type": "function_call"}:
                return ItemCall.model_validate(item)
            case {"type": "function_call_output"}:
                return ItemCallOutput.model_validate(item)
        return ItemMessage.model_validate(item)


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
