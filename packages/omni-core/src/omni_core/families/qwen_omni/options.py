"""The request options of a Qwen Omni Thinker."""

from typing import Any

from omni_core.options.http import LocalOnly
from omni_core.options.model import option
from omni_core.options.speech import VoiceOptions
from omni_core.options.text import TextOptions


class ThinkerOptions(TextOptions):
    """ThinkerOptions add to the text options the choice of whether the answer is also spoken."""

    # Its pictures and sounds may be paths. The chat route builds it from a client's decoded media.
    messages: list[dict[str, Any]] | None = TextOptions.marked("messages", LocalOnly())
    modalities: str | list[str] | None = option(
        "What the answer consists of, where `text` alone skips the stages that speak",
        values_text="a list of `text` and `audio`",
        default_text="all that the pipeline makes",
    )


class TalkerOptions(VoiceOptions):
    """TalkerOptions add to the choice of a voice how its codec frames are drawn."""

    sampling_params: dict[str, Any] | None = option(
        "What replaces some of the talker stage's `default_sampling_params` for one request",
        values_text='a mapping such as {"temperature": 0.9, "top_k": 50}',
    )
