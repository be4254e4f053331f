"""Counts the tokens of a request, for the `usage` of its answer."""

from typing import Any, Literal

from omni_core.api import Text
from omni_core.server.bodies import ClosedObject


class StreamOptions(ClosedObject):
    """StreamOptions say what a streamed answer includes."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    """vLLM's field, which puts the usage so far on every chunk."""
    include_obfuscation: Literal[False] | None = None


class TokenUsage:
    """A TokenUsage adds up the tokens of one request's chunks as they come."""

    def __init__(self) -> None:
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self._prompts: dict[int, Text] = {}
        """By each prompt's position, the latest chunk that has its counts."""

    def add(self, chunk: Text) -> None:
        """Counts the next chunk of any sample."""
        self.completion_tokens += len(chunk.tokens)
        if chunk.reasoning and not (chunk.text or chunk.tool_calls):
            self.reasoning_tokens += len(chunk.tokens)
        # Samples share their prompt, which counts once.
        if chunk.prompt_tokens and (chunk.sample == 0 or chunk.request not in self._prompts):
            self._prompts[chunk.request] = chunk

    @property
    def prompt_tokens(self) -> int:
        """Is the number of tokens in all of the prompts."""
        return sum(chunk.prompt_tokens for chunk in self._prompts.values())

    @property
    def cached_tokens(self) -> int:
        """Is how many of those came from the prefix cache."""
        return sum(chunk.cached_tokens for chunk in self._prompts.values())

    def for_completion(self) -> dict[str, Any]:
        """Returns the `usage` of a completion or a chat completion."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }

    def for_response(self) -> dict[str, Any]:
        """Returns the `usage` of a response of the Responses API."""
        return {
            "input_tokens": self.prompt_tokens,
            "output_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }

    def add_to_chunk(self, event: dict[str, Any], options: StreamOptions) -> dict[str, Any]:
        """Gives a streamed chunk that has choices the `usage` that was asked for, if any."""
        if options.continuous_usage_stats:
            event["usage"] = self.for_completion()
        elif options.include_usage:
            event["usage"] = None
        return event
