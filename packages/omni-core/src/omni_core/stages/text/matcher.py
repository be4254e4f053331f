"""Follows one answer through its grammar, and says which tokens may come next."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_core.api import InputError

_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
BIAS_OF_BYTE = np.where(_BITS_OF_BYTE, 0, -np.inf).astype(np.float32)
"""[256, 8]: for each byte of a bitmask, what is added to the logits of its eight tokens."""


class GrammarMatcher:
    """A GrammarMatcher is one answer's place in a grammar. It wraps llguidance's `LLMatcher`."""

    def __init__(self, matcher: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._matcher = matcher
        self._consumed = 0

    def bitmask(self, tokens: Sequence[int], generated: int, vocabulary: int) -> NDArray[np.uint8]:
        """Returns a bit for each token, which is set if that token may follow `tokens`.

        The last `generated` of `tokens` are the answer so far.
        """
        self._catch_up(tokens, generated)
        bits = self._matcher.compute_bitmask()
        # A matcher that has failed allows only the end token, which would pass for a whole answer.
        if self._matcher.is_error():
            raise unfinished_answer(self._matcher.get_error().partition("\n")[0])
        size = -(-vocabulary // 8)
        return np.frombuffer(bits[:size].ljust(size, b"\0"), np.uint8)

    def bias(self, tokens: Sequence[int], generated: int, vocabulary: int) -> NDArray[np.float32]:
        """Returns `bitmask` as what to add to the logits: 0, or minus infinity."""
        bitmask = self.bitmask(tokens, generated, vocabulary)
        return BIAS_OF_BYTE.take(bitmask, axis=0, mode="clip").ravel()[:vocabulary]

    def surely_allows(self, token: int, tokens: Sequence[int], generated: int) -> bool:
        """Returns True only if `bitmask` would allow this token, in a fraction of its time."""
        self._catch_up(tokens, generated)
        if token >= self._tokenizer.vocab_size or not self._tokenizer.decode_bytes([token]):
            return False  # It only pads the vocabulary.
        # Where the grammar leaves no choice of text, the mask also leaves none of its tokens.
        return not self._matcher.compute_ff_bytes() and bool(self._matcher.validate_tokens([token]))

    def can_end_after(self, answer: Sequence[int]) -> bool:
        """Returns whether these tokens are a whole answer. It uses up a matcher that was new."""
        return bool(self._matcher.consume_tokens(answer) and self._matcher.is_accepting())

    def _catch_up(self, tokens: Sequence[int], generated: int) -> None:
        """Reads each token once, so a sequence that is preempted and replayed keeps its place."""
        if generated > self._consumed:
            self._matcher.consume_tokens(tokens[self._consumed - generated :])
            self._consumed = generated


def unfinished_answer(cause: str) -> InputError:
    """Returns the error for an answer that its grammar could not be held to."""
    return InputError(
        f"The answer could not be held to its schema ({cause:.200}). Simplify the schema, above "
        "all its `pattern`, `anyOf` and length bounds."
    )
