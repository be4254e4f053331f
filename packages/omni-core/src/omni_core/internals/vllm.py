"""Holds the private names of vLLM that omni uses. Nothing here imports vLLM."""

from typing import Any


def banned_token_arguments(words: list[list[int]]) -> dict[str, Any]:
    """Returns the arguments of `SamplingParams` that ban these runs of token ids.

    The public `bad_words` takes text and tokenises it anew, which may give other ids.
    """
    return {"_bad_words_token_ids": words}
