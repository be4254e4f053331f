"""Turns tokens into text as they come, and ends it at a stop string."""

from collections.abc import Callable, Sequence

_CONTEXT = 4  # Tokens. Whether a token brings a space can depend on those before it.


class Writer:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str],
        before: Sequence[int] = (),
        min_tokens: int = 0,
        keeps_stop: bool = False,
    ) -> None:
        self.stopped = False
        self._decode, self._stops = decode, stops
        self._tokens = list(before[-_CONTEXT:])
        while self._tokens and decode(self._tokens).startswith("\ufffd"):  # Half a character.
            del self._tokens[0]
        self._written = len(self._tokens)
        self._held, self._owed, self._keeps_stop = "", min_tokens, keeps_stop

    def add(self, token: int) -> str:
        """Holds back half a character, and whatever could be the start of a stop string."""
        self._tokens.append(token)
        self._owed -= 1
        if not (new := self._unwritten()) or new.endswith("\ufffd"):
            return ""
        self._tokens = self._tokens[self._written :]
        self._written = len(self._tokens)
        return self._release(self._held + new)

    @property
    def holds_back(self) -> bool:
        """Its last tokens may yet turn out to be part of a stop string."""
        return bool(self._held)

    def finish(self) -> str:
        if self.stopped:
            return ""
        last = self._release(self._held + self._unwritten())
        return last if self.stopped else last + self._held

    def _unwritten(self) -> str:
        return self._decode(self._tokens)[len(self._decode(self._tokens[: self._written])) :]

    def _release(self, text: str) -> str:
        found = [(text.find(stop) + len(stop), -len(stop)) for stop in self._stops if stop in text]
        if found and self._owed < 0:
            self.stopped = True
            return text[: min(found)[0] if self._keeps_stop else sum(min(found))]
        doubtful = (
            n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n])
        )
        cut = len(text) - max(doubtful, default=0)
        self._held = text[cut:]
        return text[:cut]
