"""What a client may send. A field that omni lacks is taken only where it asks for nothing."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from omni_core.options.checks import MAX_PROMPT
from omni_core.server.bodies import Name, Part
from omni_core.server.voices import Voice

_NULLABLE = ("turn_detection", "transcription", "language", "prompt")
_DEEPEST = 5


def _only(*values: object) -> BeforeValidator:
    def check(value: object) -> object:
        if value not in values:
            remedy = " or ".join(map(json.dumps, values))
            raise ValueError(f"{value!r:.80} is not available on this server. Give {remedy}")
        return value

    return BeforeValidator(check)


Words = Annotated[str, Field(max_length=MAX_PROMPT)]
Milliseconds = Annotated[int, Field(ge=0, le=10_000)]
Absent = Annotated[None, _only(None)]
Empty = Annotated[list[Any] | None, _only([], None)]
Modalities = Annotated[list[Literal["text", "audio"]], Field(min_length=1, max_length=2)]
Tokens = Annotated[int, Field(ge=1, le=2**31)] | Literal["inf"]


class AudioFormat(Part):
    type: Annotated[str, _only("audio/pcm", "audio/pcmu", "audio/pcma")] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.rate not in (None, rate := 24000 if self.type == "audio/pcm" else 8000):
            raise ValueError(f"The `rate` of {self.type} is {rate}. Resample to that")
        self.rate = rate
        return self


class TurnDetection(Part):
    type: Annotated[str, _only("server_vad")] = "server_vad"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: Absent = None


class Transcription(Part):
    model: Name | None = None
    language: Name | None = None
    prompt: Words | None = None


class Input(Part):
    format: AudioFormat = AudioFormat()
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = None
    noise_reduction: Absent = None


class Output(Part):
    format: AudioFormat = AudioFormat()
    voice: Voice | None = None
    speed: Annotated[float, Field(gt=0)] = 1.0


class Sound(Part):
    input: Input = Input()
    output: Output = Output()


class _Answering(Part):
    instructions: Words = ""
    output_modalities: Modalities = Field(default=["text"])
    max_output_tokens: Tokens = "inf"
    tools: Empty = Field(default=[])
    tool_choice: Annotated[str, _only("auto", "none")] = "auto"
    prompt: Absent = None


class Settings(_Answering):
    type: Annotated[str, _only("realtime")] = "realtime"
    model: Name | None = None
    audio: Sound = Sound()
    truncation: Annotated[str, _only("auto")] = "auto"
    include: Empty = None
    tracing: Absent = None

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        return _Updated.model_validate({"session": merged(self.model_dump(), changes)}).session


class _Updated(Part):
    session: Settings


class _OwnSound(Part):
    output: Output = Output()


class Overrides(_Answering):
    """For one response."""

    audio: _OwnSound = _OwnSound()
    conversation: Annotated[str, _only("auto")] = "auto"
    input: Absent = None
    metadata: (
        Annotated[dict[Name, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None
    ) = None


class Content(Part):
    type: Annotated[str, _only("input_text", "input_audio", "output_text", "output_audio")]
    text: Words | None = None
    transcript: Words | None = None
    audio: str | None = None


class Message(Part):
    type: Annotated[str, _only("message")]
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Content], Field(min_length=1, max_length=64)]
    id: Name | None = None
    object: Literal["realtime.item"] | None = None
    status: Literal["completed", "incomplete", "in_progress"] | None = None


class Event(Part):
    type: str
    event_id: Annotated[str, Field(max_length=512)] | None = None


class Update(Event):
    session: dict[str, Any]


class Append(Event):
    audio: str


class Create(Event):
    item: Message
    previous_item_id: Name | None = None


class OfItem(Event):
    item_id: Name


class Truncate(OfItem):
    content_index: Annotated[int, _only(0)]
    audio_end_ms: Annotated[int, Field(ge=0)]


class Respond(Event):
    response: Overrides = Overrides()


class Cancel(Event):
    response_id: Name | None = None


def merged(old: Mapping[str, Any], new: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """A null counts as left out, except where it turns something off."""
    found = dict(old)
    for key, value in new.items():
        if isinstance(value, dict) and depth < _DEEPEST:
            is_kept = key not in ("format", "voice") and isinstance(old.get(key), dict)
            found[key] = merged(old[key] if is_kept else {}, value, depth + 1)
        elif value is not None or key in _NULLABLE:
            found[key] = value
    return found
