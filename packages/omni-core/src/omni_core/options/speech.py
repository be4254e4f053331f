"""The options of a model that speaks."""

from typing import Any

from pydantic import field_validator

from omni_core.options.http import MAX_SERVED_NAME, ServerLength, Upload
from omni_core.options.model import MAX_TEXT_LENGTH, Options, option

MAX_SERVED_SPEECH = 4096
"""The most characters that a client may send to be spoken, which is OpenAI's limit."""
SPEAKER_SEPARATOR = ":"
"""It joins a voice's name and one of its speakers, as in "en_GB-vctk-medium:p239"."""


class VoiceOptions(Options):
    """VoiceOptions are those of a model that has named voices."""

    subject = "speech"

    voice: str | None = option(
        "The name of the voice that speaks, never a path", default_text="the stage's `voice`"
    )


class SpeedOptions(Options):
    """SpeedOptions are those of a model that can speak faster or slower."""

    subject = "speech"

    speed: float = option(
        "How fast to speak, as a multiple of the usual pace", default=1.0, ge=0.25, le=4
    )


class SpeechOptions(SpeedOptions, VoiceOptions):
    """SpeechOptions are those of omni's own speech stage."""

    speaker: int | str | None = option(
        "Who speaks, in a voice that has several speakers",
        values_text="a speaker's name or number",
        default_text="the voice's default",
    )


class CloningOptions(SpeedOptions):
    """CloningOptions are those of a model that clones a voice, or follows a description of one."""

    ref_audio: Any = option(
        "A recording of the voice to clone, which may be given as the input instead",
        Upload("audio"),
        values_text="a recording",
        default_text="a voice that the seed picks",
    )
    ref_text: str = option(
        "The whole transcript of `ref_audio`",
        ServerLength(MAX_SERVED_SPEECH),
        default="",
        default_text="what Whisper hears",
        max_length=MAX_TEXT_LENGTH,
    )
    instructions: str = option(
        "A description of the voice, in the terms of the model's makers",
        ServerLength(MAX_SERVED_SPEECH),
        default="",
        max_length=MAX_TEXT_LENGTH,
    )
    language: str = option(
        "The language of the text, as a code or an English name",
        ServerLength(MAX_SERVED_NAME),
        default="",
        max_length=MAX_TEXT_LENGTH,
    )

    @field_validator("ref_text", "instructions", "language", mode="before")
    @classmethod
    def _make_encodable(cls, value: object) -> object:
        """Replaces lone surrogates, which a tokenizer cannot read, and trims the ends."""
        return value.encode(errors="replace").decode().strip() if isinstance(value, str) else value
