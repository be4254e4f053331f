"""The parts of a language model's answer, other than its text."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A ToolCall asks the caller to run one of the request's `tools`.

    In a `Text` chunk it may be only the next piece of a call. The pieces of one call have the same
    `index`, `id` and `name`, and their `arguments` join to the whole. Calls never overlap.
    """

    index: int
    """Its place among its sample's calls, from 0."""
    id: str
    """The `tool_call_id` for the message that gives the model its result."""
    name: str
    arguments: str
    """A JSON object, as text. It is sure to parse only if the call was forced or the tool is
    strict, and the answer did not end with "length"."""


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """A TokenLogprob says how likely the model found one token."""

    token: int
    utf8: bytes
    """The bytes of its text, which may be only part of a character."""
    logprob: float
    """It is from the model's own logits, before any penalty, bias, grammar or temperature."""
    top: "tuple[TokenLogprob, ...]" = ()
    """The `top_logprobs` likeliest tokens at its place, the likeliest first."""

    @property
    def text(self) -> str:
        """Is its text, with U+FFFD for a part of a character."""
        return self.utf8.decode(errors="replace")
