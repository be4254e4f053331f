"""Cuts text into sentences as it arrives. Where the pieces end makes no difference."""

import re

MAX_SENTENCE = 300
"""Characters. A longer one is cut at a clause, or else between words."""

_CLOSERS = "\"')\\]}*_\u2019\u201d\u00bb\u300d\u300f\uff09"
_WIDE_STOPS = "\u3002\uff01\uff1f\uff61"  # No space follows these.
_STOPS = ".!?\u2026\u061f\u06d4\u0964"
# Each end needs the character after it, so more text never changes a match.
_END = re.compile(
    rf"(?P<line>[\n\r\u2028\u2029])"
    rf"|[{_WIDE_STOPS}][{_WIDE_STOPS}{_CLOSERS}]*(?=[^{_WIDE_STOPS}{_CLOSERS}])"
    rf"|(?P<stop>[{_STOPS}]+)(?P<closers>[{_CLOSERS}]*)(?=\s)"
)
_CLAUSE = re.compile(r"[,;:\u2014](?=\s)|[\u3001\uff0c\uff1b\uff1a]")
_WORD = re.compile(r"[\w.]*$")
_LIST_NUMBER = re.compile(r"(?:^[\W_]*|:\s+)(?:\d{1,3}|[a-z]|[ivx]+|[IVX]+)$")
_DOTTED = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]")
_NEXT_WORD = re.compile(r"\s+[^\w\s]*(\w+)(?=\W)")
_INTRODUCERS = re.compile(
    r"Mrs?|Ms|Mx|Dr|Prof|Rev|Hon|Gen|Col|Capt|Lt|Sgt|Sen|Rep|Gov|Mt|Mme|Mlle|Sra|vs|cf|viz"
    r"|[eE]\.g|[iI]\.e"
)
_ABBREVIATIONS = re.compile(
    r"etc|inc|ltd|co|corp|jr|sr|st|ave|rd|blvd|dept|approx|est|figs?|vol|ch|pp|eq|al|ft|lbs?|oz"
    r"|tsp|tbsp|min|max|sec|hrs?|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|[^\W\d]",
    re.IGNORECASE,
)
_OPENERS = re.compile(
    r"The|This|That|These|Those|There|Then|It|Its|He|She|We|They|You|But|And|So|If|In|When|What"
    r"|How|Why|However|My|Our"
)


class Sentences:
    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str) -> list[str]:
        """Those that are now sure to have ended."""
        found = []
        for start in range(0, len(text), MAX_SENTENCE):
            self._held = (self._held + text[start : start + MAX_SENTENCE]).lstrip()
            while end := _first_end(self._held[: MAX_SENTENCE + 1]):
                found.append(self._held[:end].rstrip())
                self._held = self._held[end:].lstrip()
        return found

    def finish(self) -> list[str]:
        """The rest, once the text has ended."""
        return self.feed("\n")


def _first_end(text: str) -> int | None:
    is_full = len(text) > MAX_SENTENCE
    for match in _END.finditer(text):
        ends = not match["stop"] or _ends(match)
        if ends:
            return match.end()
        if ends is None and not is_full and not re.search(r"[\n\r]", text[match.end() :]):
            return None
    if not is_full:
        return None
    clauses = [match.end() for match in _CLAUSE.finditer(text, MAX_SENTENCE // 3, MAX_SENTENCE)]
    spaces = [match.start() for match in re.finditer(r"\s", text)]
    return max(clauses or spaces or [MAX_SENTENCE])


def _ends(match: re.Match[str]) -> bool | None:
    """Whether a stop ends its sentence. None if that depends on a word that has yet to come."""
    before, stop = match.string[: match.start()], match["stop"]
    word = next(_WORD.finditer(before))[0] if stop == "." else ""
    if stop == "." and (_INTRODUCERS.fullmatch(word) or _LIST_NUMBER.search(before)):
        return False
    is_short = bool(_ABBREVIATIONS.fullmatch(word) or _DOTTED.fullmatch(word))
    may_go_on = stop.endswith(("..", "\u2026")) or (match["closers"] and stop != ".")
    if not (is_short or may_go_on or word == "No"):
        return True
    if not (following := _NEXT_WORD.match(match.string, match.end())):
        return None
    if is_short:  # A capital may be a name: "J. Smith", "the U.S. Army".
        return bool(_OPENERS.fullmatch(following[1]))
    return not (following[1][0].isdigit() if word == "No" else following[1][0].islower())
