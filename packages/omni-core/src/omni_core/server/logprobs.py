"""Writes tokens' log-probabilities in the shapes of OpenAI's routes."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from omni_core.api import TokenLogprob

LOWEST_LOGPROB = -9999.0
"""OpenAI's value for a token that cannot occur, since JSON has no infinity."""


def logprob_records(tokens: Iterable[TokenLogprob]) -> list[dict[str, Any]]:
    """Returns log-probabilities as chat completions and responses have them."""
    return [
        _record(token) | {"top_logprobs": [_record(other) for other in token.top]}
        for token in tokens
    ]


class LogprobColumns:
    """LogprobColumns writes one choice's log-probabilities as legacy completions have them."""

    def __init__(self, offset: int) -> None:
        """`offset` is the number of characters before the choice's first token."""
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, tokens: Sequence[TokenLogprob]) -> dict[str, list[Any]]:
        """Returns the columns for the choice's next tokens."""
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(token.utf8))
        return {
            "tokens": [_legacy_name(token) for token in tokens],
            "token_logprobs": [_finite(token) for token in tokens],
            "top_logprobs": [
                {_legacy_name(other): _finite(other) for other in (*token.top, token)}
                for token in tokens
            ],
            "text_offset": offsets,
        }


def _legacy_name(token: TokenLogprob) -> str:
    """Spells a part of a character by its bytes, as OpenAI does, so that keys stay distinct."""
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)


def _record(token: TokenLogprob) -> dict[str, Any]:
    return {"token": token.text, "bytes": list(token.utf8), "logprob": _finite(token)}


def _finite(token: TokenLogprob) -> float:
    return token.logprob if token.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
