"""The options of a model that transcribes speech."""

from omni_core.options.http import MAX_SERVED_NAME, ServerLength
from omni_core.options.model import Options, option


class TranscribeOptions(Options):
    """TranscribeOptions say what language is heard, and what is written about it."""

    subject = "transcription"

    language: str | None = option(
        "The spoken language, as a code, an English name or `auto`",
        ServerLength(MAX_SERVED_NAME),
        default_text="the stage's or the model's, or else detected",
    )
    task: str | None = option(
        "Whether to write what was said, or to translate it into English",
        values_text="`transcribe` or `translate`",
        default_text="the model's, or else `transcribe`",
    )
    timestamps: bool = option("Also give segments, with the time of each", default=False)
    # A pipeline gives an option to every stage that names it, and `temperature` is the answer's.
    transcript_temperature: float = option(
        "How random the transcript is, where 0 is greedy and any other value needs an `n` of 1",
        default=0.0,
        ge=0,
        le=1,
    )
    skip_damaged: bool = option(
        "Transcribe what remains of a damaged file, with the notice `damaged_audio`", default=False
    )
