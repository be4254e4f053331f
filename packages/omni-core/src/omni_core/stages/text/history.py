"""Keeps count of a sequence's tokens, for the penalties."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class TokenHistory:
    """A TokenHistory reads each token once, so that a step's cost does not grow with the prompt."""

    def __init__(self) -> None:
        self._read = 0
        self._index_of: dict[int, int] = {}
        self._tokens = array("q")
        self._counts = array("f")

    def update(
        self, tokens: Sequence[int], generated: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Returns the distinct tokens so far, and how often each is among the last `generated`.

        `tokens` must begin with those of the last call. Negative ones are left out.
        """
        answer_start = len(tokens) - generated
        for position in range(self._read, len(tokens)):
            token = tokens[position]
            if token < 0:
                continue
            if token not in self._index_of:
                self._index_of[token] = len(self._tokens)
                self._tokens.append(token)
                self._counts.append(0)
            if position >= answer_start:
                self._counts[self._index_of[token]] += 1
        self._read = len(tokens)
        return np.array(self._tokens, np.int64), np.array(self._counts, np.float32)
