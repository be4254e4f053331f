"""Turns tokens into text as they come, and ends it at a stop string."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress

_CONTEXT = 4  # Tokens. Whether a token brings a space can depend on those before it.


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str],
        before: Sequence[int] = (),
        min_tokens: int = 0,
        keeps_stop: bool = False,
        skipped: Mapping[str, int] | None = None,
    ) -> None:
        """`skipped` has the control tokens that `decode` leaves out, by name. A stop string that
        has such a name in it still matches."""
        self.stopped = False
        self._decode, self._stops = decode, stops
        self._tokens = list(before[-_CONTEXT:])
        while self._tokens and decode(self._tokens).startswith("\ufffd"):  # Half a character.
            del self._tokens[0]
        self._written = len(self._tokens)
        self._held, self._owed, self._keeps_stop = "", min_tokens, keeps_stop
        self._is_shown: list[bool] = []
        """For each character that is held."""
        all_stops = "\0".join(stops)
        self._named = {token: name for name, token in (skipped or {}).items() if name in all_stops}

    def add(self, token: int) -> str:
        """Holds back half a character, and whatever could be the start of a stop string."""
        self._tokens.append(token)
        self._owed -= 1
        if token in self._named:
            return self._release(self._named[token], is_shown=False)
        if not (new := self._unwritten()) or new.endswith("\ufffd"):
            return ""
        self._tokens = self._tokens[self._written :]
        self._written = len(self._tokens)
        return self._release(new)

    @property
    def holds_back(self) -> bool:
        """Its last tokens may yet turn out to be part of a stop string."""
        return bool(self._held)

    def finish(self) -> str:
        if self.stopped:
            return ""
        last = self._release(self._unwritten())
        return last if self.stopped else last + self._take(len(self._held))

    def _unwritten(self) -> str:
        return self._decode(self._tokens)[len(self._decode(self._tokens[: self._written])) :]

    def _release(self, new: str, is_shown: bool = True) -> str:
        self._held = text = self._held + new
        self._is_shown += [is_shown] * len(new)
        found = [(text.find(stop) + len(stop), -len(stop)) for stop in self._stops if stop in text]
        if found and self._owed < 0:
            self.stopped = True
            end, start = min(found)[0], sum(min(found))
            return self._take(start) + (text[start:end] if self._keeps_stop else "")
        doubtful = (
            n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n])
        )
        return self._take(len(text) - max(doubtful, default=0))

    def _take(self, count: int) -> str:
        """Gives up the first characters that are held, and returns those that are to be shown."""
        taken = "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return taken
