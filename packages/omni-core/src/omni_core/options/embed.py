"""The options of a model that turns texts into vectors."""

from typing import Annotated

from pydantic import Field

from omni_core.options.http import MAX_SERVED_NAME, ServerLength
from omni_core.options.model import MAX_TEXT_LENGTH, Options, option


class EmbedOptions(Options):
    """EmbedOptions say which texts are embedded, and how."""

    subject = "embeddings"

    texts: list[Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]] | None = option(
        "Several texts in place of the prompt, where sample i is the vector of text i",
        values_text=f"a list of texts, each of up to {MAX_TEXT_LENGTH} characters",
        min_length=1,
    )
    prompt_name: str | None = option(
        "Which of the model's own prompts goes before each text, such as `query` or `document`",
        ServerLength(MAX_SERVED_NAME),
        default_text="the model's default prompt, if it has one",
    )
    dimensions: int | None = option(
        "Keep only this many of each vector's first numbers",
        default_text="all of them",
        ge=1,
    )
    truncate: bool = option(
        "Cut a text that has too many tokens, and do not refuse it", default=False
    )
