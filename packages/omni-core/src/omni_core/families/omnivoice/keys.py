"""Declares the key of a deploy file that only OmniVoice reads."""

from pydantic import BaseModel, Field


class OmniVoiceKeys(BaseModel):
    """OmniVoiceKeys set up voice cloning."""

    transcribe_model: str | None = Field(
        None,
        min_length=1,
        description="The Whisper model that transcribes a reference recording that has no text",
    )
