"""The options of a model that transcribes speech."""

from omni_core.options.http import MAX_SERVED_NAME, ServerLength
from omni_core.options.model import Options, option

MAX_BEAM_SIZE = 10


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
    timestamps: bool = option("Give segments and words, with the time of each", default=True)
    beam_size: int = option(
        "How many texts the search keeps at each step, where 1 is greedy",
        default=1,
        ge=1,
        le=MAX_BEAM_SIZE,
    )
    vad: bool = option(
        "Transcribe only where the voice detector finds speech; turn it off for singing",
        default=True,
    )
    # A pipeline gives an option to every stage that names it, and `temperature` is the answer's.
    transcript_temperature: float = option(
        "How random the first attempt is; any value but 0 needs an `n` and a `beam_size` of 1",
        default=0.0,
        ge=0,
        le=1,
    )
    skip_damaged: bool = option(
        "Transcribe what remains of a damaged file, with the notice `damaged_audio`", default=False
    )
