"""Cuts text into sentences as it arrives. The result does not depend on how it arrives."""

import re

MAX_SENTENCE = 300
"""The most characters in a sentence. A longer one is cut at a clause, or else between words."""

# Closing quotes, brackets and Markdown emphasis, which stay with the sentence before them.
_CLOSERS = "\"')\\]}*_\u2019\u201d\u00bb\u300d\u300f\uff09"
_WIDE_STOPS = "\u3002\uff01\uff1f\uff61"  # No space follows these.
_STOPS = ".!?\u2026\u061f\u06d4\u0964"
# Each end needs the character after it, so more text never changes a match.
_POSSIBLE_END = re.compile(
    rf"(?P<line>[\n\r\u2028\u2029])"
    rf"|[{_WIDE_STOPS}][{_WIDE_STOPS}{_CLOSERS}]*(?=[^{_WIDE_STOPS}{_CLOSERS}])"
    rf"|(?P<stop>[{_STOPS}]+)(?P<closers>[{_CLOSERS}]*)(?=\s)"
)
_CLAUSE_END = re.compile(r"[,;:\u2014](?=\s)|[\u3001\uff0c\uff1b\uff1a]")
_LAST_WORD = re.compile(r"[\w.]*$")
_LIST_NUMBER = re.compile(r"(?:^[\W_]*|:\s+)(?:\d{1,3}|[a-z]|[ivx]+|[IVX]+)$")
_INITIALS = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]")
_NEXT_WORD = re.compile(r"\s+[^\w\s]*(\w+)(?=\W)")
# These abbreviations introduce what follows them, and so never end a sentence.
_INTRODUCERS = re.compile(
    r"Mrs?|Ms|Mx|Dr|Prof|Rev|Hon|Gen|Col|Capt|Lt|Sgt|Sen|Rep|Gov|Mt|Mme|Mlle|Sra|vs|cf|viz"
    r"|[eE]\.g|[iI]\.e"
)
# These may end a sentence, which the next word decides.
_ABBREVIATIONS = re.compile(
    r"etc|inc|ltd|co|corp|jr|sr|st|ave|rd|blvd|dept|approx|est|figs?|vol|ch|pp|eq|al|ft|lbs?|oz"
    r"|tsp|tbsp|min|max|sec|hrs?|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|[^\W\d]",
    re.IGNORECASE,
)
_SENTENCE_OPENERS = re.compile(
    r"The|This|That|These|Those|There|Then|It|Its|He|She|We|They|You|But|And|So|If|In|When|What"
    r"|How|Why|However|My|Our"
)


class SentenceSplitter:
    """Splits one stream of text into sentences, each as soon as it is sure to have ended."""

    def __init__(self) -> None:
        self._pending = ""

    @property
    def pending(self) -> str:
        """The start of the sentence that has not yet ended."""
        return self._pending

    def feed(self, text: str) -> list[str]:
        """Takes more text, and returns the sentences that are now sure to have ended."""
        sentences = []
        for start in range(0, len(text), MAX_SENTENCE):
            self._pending = (self._pending + text[start : start + MAX_SENTENCE]).lstrip()
            while end := _first_end(self._pending[: MAX_SENTENCE + 1]):
                sentences.append(self._pending[:end].rstrip())
                self._pending = self._pending[end:].lstrip()
        return sentences

    def finish(self) -> list[str]:
        """Returns the remaining sentences, once the text has ended."""
        return self.feed("\n")


def _first_end(text: str) -> int | None:
    """Returns where the text's first sentence ends, or None if more text must come first."""
    is_too_long = len(text) > MAX_SENTENCE
    for match in _POSSIBLE_END.finditer(text):
        is_end = _ends_sentence(match) if match["stop"] else True
        if is_end:
            return match.end()
        if is_end is None and not is_too_long and not re.search(r"[\n\r]", text[match.end() :]):
            return None  # The word that decides it may still come.
    return _forced_end(text) if is_too_long else None


def _forced_end(text: str) -> int:
    """Returns where to cut a sentence that is too long: after a clause, or else at a space."""
    clauses = [match.end() for match in _CLAUSE_END.finditer(text, MAX_SENTENCE // 3, MAX_SENTENCE)]
    spaces = [match.start() for match in re.finditer(r"\s", text)]
    return max(clauses or spaces or [MAX_SENTENCE])


def _ends_sentence(match: re.Match[str]) -> bool | None:
    """Returns whether a stop ends its sentence, or None if that depends on a word yet to come."""
    before = match.string[: match.start()]
    stop = match["stop"]
    word = next(_LAST_WORD.finditer(before))[0] if stop == "." else ""
    if stop == "." and (_INTRODUCERS.fullmatch(word) or _LIST_NUMBER.search(before)):
        return False
    is_abbreviation = bool(_ABBREVIATIONS.fullmatch(word) or _INITIALS.fullmatch(word))
    is_ellipsis = stop.endswith(("..", "\u2026"))
    is_quoted_exclamation = bool(match["closers"]) and stop != "."
    if not (is_abbreviation or is_ellipsis or is_quoted_exclamation or word == "No"):
        return True
    following = _NEXT_WORD.match(match.string, match.end())
    if following is None:
        return None
    next_word = following[1]
    if is_abbreviation:  # A capital may be a name: "J. Smith", "the U.S. Army".
        return bool(_SENTENCE_OPENERS.fullmatch(next_word))
    if word == "No":  # As in "No. 5".
        return not next_word[0].isdigit()
    return not next_word[0].islower()
