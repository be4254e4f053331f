"""Turns tokens into text as they come, and ends the text at a stop string.

tokenizers' `DecodeStream` cannot do the decoding. It has no way to flush an answer that ends in
the middle of a character, it raises an error when a SentencePiece model emits a stray byte, and it
works only with tokenizers that are backed by Rust.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress

_CONTEXT_TOKENS = 4  # Whether a token brings a leading space can depend on those before it.
_PARTIAL_CHARACTER = "\ufffd"  # What an incomplete UTF-8 sequence is decoded as.


class Detokenizer:
    """A Detokenizer decodes one answer incrementally, and watches it for stop strings."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str],
        before: Sequence[int] = (),
        min_tokens: int = 0,
        keeps_stop: bool = False,
        skipped: Mapping[str, int] | None = None,
    ) -> None:
        """Starts an answer, which continues the tokens in `before`.

        No stop string ends it within its first `min_tokens` tokens. With `keeps_stop`, the stop
        string is part of the text. `skipped` has the control tokens that `decode` leaves out, by
        name. A stop string that contains such a name still matches.
        """
        self.stopped = False
        """Whether a stop string has ended the text."""
        self._decode = decode
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._tokens_until_stops = min_tokens  # Stop strings apply once this is negative.

        # The window starts with tokens whose text is already known, as context for the rest.
        self._window = list(before[-_CONTEXT_TOKENS:])
        while self._window and decode(self._window).startswith(_PARTIAL_CHARACTER):
            del self._window[0]
        self._context_length = len(self._window)

        self._pending = ""
        """The text that is held back, because it may be the start of a stop string."""
        self._is_visible: list[bool] = []
        """For each pending character, False if it is part of a skipped control token's name."""
        all_stops = "\0".join(stops)
        self._controls_in_stops = {
            token: name for name, token in (skipped or {}).items() if name in all_stops
        }

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that can now be shown.

        It holds back a partial character, and whatever could be the start of a stop string.
        """
        self._window.append(token)
        self._tokens_until_stops -= 1
        if token in self._controls_in_stops:
            return self._append_text(self._controls_in_stops[token], is_visible=False)
        new_text = self._decode_new_tokens()
        if not new_text or new_text.endswith(_PARTIAL_CHARACTER):
            return ""
        self._window = self._window[self._context_length :]
        self._context_length = len(self._window)
        return self._append_text(new_text)

    @property
    def holds_back(self) -> bool:
        """Returns whether its last tokens may yet turn out to be part of a stop string."""
        return bool(self._pending)

    def finish(self) -> str:
        """Returns all the text that is still held back, once the answer has no more tokens."""
        if self.stopped:
            return ""
        text = self._append_text(self._decode_new_tokens())
        if not self.stopped:
            text += self._release(len(self._pending))
        return text

    def _decode_new_tokens(self) -> str:
        context = self._decode(self._window[: self._context_length])
        return self._decode(self._window)[len(context) :]

    def _append_text(self, new_text: str, is_visible: bool = True) -> str:
        """Adds to the pending text, and returns as much of it as cannot be in a stop string."""
        if not self._stops:
            return new_text
        self._pending += new_text
        self._is_visible += [is_visible] * len(new_text)
        text = self._pending
        stop = _first_stop(text, self._stops) if self._tokens_until_stops < 0 else None
        if stop is None:
            return self._release(len(text) - _partial_stop_length(text, self._stops))
        self.stopped = True
        before_stop = self._release(text.find(stop))
        return before_stop + stop if self._keeps_stop else before_stop

    def _release(self, count: int) -> str:
        """Removes the first `count` pending characters, and returns the visible ones."""
        released = "".join(compress(self._pending[:count], self._is_visible))
        self._pending = self._pending[count:]
        self._is_visible = self._is_visible[count:]
        return released


def _first_stop(text: str, stops: Sequence[str]) -> str | None:
    """Returns the stop string that ends first in the text, or the longest if several do."""
    present = [stop for stop in stops if stop in text]
    if not present:
        return None
    return min(present, key=lambda stop: (text.find(stop) + len(stop), -len(stop)))


def _partial_stop_length(text: str, stops: Sequence[str]) -> int:
    """Returns how many characters at the text's end could be the start of a stop string."""
    longest = 0
    for stop in stops:
        for length in range(longest + 1, len(stop)):
            if text.endswith(stop[:length]):
                longest = length
    return longest
