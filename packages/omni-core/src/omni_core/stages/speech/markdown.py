"""Turns Markdown into plain text and pauses, as it arrives.

A Markdown parser needs a whole document, but an answer must be spoken while it is being written.
So lines are told apart here, and only the markup within them is left to markdown-it. Each decision
waits until no later text can change it, so the result does not depend on how the text arrives.
"""

import re
from enum import Enum

from omni_core.stages.speech.inline_markdown import (
    ATTRIBUTES,
    end_of_emphasis,
    has_markup,
    is_unfinished,
    plain_text,
    without_open_emphasis,
)


class Pause(Enum):
    """A Pause is a break in the speech. Its value is its length in seconds, at normal speed."""

    NONE = 0.0
    CLAUSE = 0.1
    SENTENCE = 0.25
    LINE = 0.4
    PARAGRAPH = 0.75
    HEADING = 1.0


_MAX_INLINE = 1000
"""Markup that is still open after this many characters no longer holds its words back."""
_MAX_PARSES = 16
"""Nor does it after this many attempts to find its end, as each takes time."""
_MAX_HIDDEN = 20_000
"""Front matter, a comment or a script that is longer than this is taken for text."""

_NEWLINES = re.compile(r"\r\n?|[\x0b\x0c\x85\u2028]")
_TERMINAL_COLOR = re.compile(r"\x1b\[[\d;]*m")
_WORD = re.compile(r"[^\s\u3002\uff01\uff1f]*[\s\u3002\uff01\uff1f]")  # CJK stops have no space.
_QUOTE_MARKS = r"[ \t]*(?:>(?![=\d])[ \t]*)*"
_LINE_START = re.compile(
    rf"{_QUOTE_MARKS}(?:(?P<bullet>[-*+\u2022][ \t]+(?:\[[ xX]\][ \t]+)?|\[\^[\w-]+\]:[ \t]+)"
    r"|(?=(?P<number>\d{1,3})[.)][ \t]))?"
)
# A line's kind is known once it has a letter that is not part of a marker or a label.
_KIND_IS_KNOWN = re.compile(r"[^\[\n]*?[^\W\d_]|[^\]\n]*\][^:\n][^\n]*?[^\W\d_]")
_ITEM_MARKS = r"(?:(?:[-*+\u2022>]|(?P<number>\d{1,3}[.)]))[ \t]+)*"
_NEEDS_WHOLE_LINE = re.compile(
    rf"{_QUOTE_MARKS}(?:{_ITEM_MARKS}(?:```|~~~)|(?:[-*+][ \t]+)?(?:[#|]|\[[^\]]*\]:|\[!\w+\]))"
)
# Fiction breaks scenes with tildes, so they open code only when a language follows them.
_FENCE = re.compile(rf"{_ITEM_MARKS}(?P<fence>`{{3,}}(?=[^`]*$)|~{{3,}}(?= ?[a-z{{][^~]*$))")
_HEADING = re.compile(rf"#{{1,6}}(?:\s+(.*?))?(?:\s#+|\s{ATTRIBUTES})?")
_ALERT = re.compile(r"\[!(?P<kind>\w+)\][-+]?(?:\s+(?P<title>.*))?")
_RULE = re.compile(r"([-*_=~])(?:\s*\1){2,}")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-:|\s]+")
_LINK_DEFINITION = re.compile(r"""\[[^\]^]+\]:\s*\S*(?:[/#]|\.\w)\S*(?:\s+["'(].*["')])?""")
_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*\n(?:#.*\n|\n)*[\w-]+ ?[:=].*\n"
    r"""(?:(?:[\w"'-]+ ?[:=].*|[-#\[\] \t].*)?\n)*?(?:\1|\.\.\.)[ \t]*\n"""
)
_FRONT_MATTER_START = re.compile(r"(?:---|\+\+\+)[ \t]*\n")
_HIDDEN_HTML = re.compile(r"[ \t]*(?:<!--.*?-->|<(script|style)\b.*?</\1>)", re.DOTALL)
_HIDDEN_START = re.compile(r"[ \t]*<(?:!--|script\b|style\b)")


class MarkdownReader:
    """A MarkdownReader takes one stream of Markdown, and gives what is to be said and the pauses.

    Plain text is Markdown too: a blank line ends a paragraph, and a wrapped line does not.
    """

    def __init__(self) -> None:
        self._partial_word = ""
        self._unread = ""
        """Whole words, from the start of a line whose kind is not yet known."""
        self._inline = ""
        """Words that wait for the markup that they open to be closed."""
        self._failed_parses = 0
        self._open_emphasis: list[str] = []
        """The marks of emphasis that was too long to wait for. Its end is still to be removed."""
        self._hides_blocks = True
        self._pieces: list[str | Pause] = []
        self._is_first_line = True
        self._is_mid_line = False
        self._line_end = ""
        self._in_list = False
        self._in_table = False
        self._fence = ""

    def feed(self, text: str) -> list[str | Pause]:
        """Takes more Markdown, and returns the text and pauses that are now certain."""
        text = self._partial_word + text.replace("\ufeff", "")
        held_return = "\r" if text.endswith("\r") else ""  # A line feed may follow it.
        text = _NEWLINES.sub("\n", text.removesuffix(held_return)).replace("\u2029", "\n\n")
        start = 0
        while True:
            word = _WORD.match(text, start, start + _MAX_INLINE)
            end = word.end() if word else start + _MAX_INLINE
            if end > len(text):
                break
            self._take(_TERMINAL_COLOR.sub("", text[start:end]))
            start = end
        self._partial_word = text[start:] + held_return
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[str | Pause]:
        """Returns the rest, once the text has ended."""
        self._pieces = self.feed("\n")
        while self._unread:
            self._read_unclosed_block()
        self._pause(Pause.PARAGRAPH)
        return self.feed("")

    def _take(self, word: str) -> None:
        if self._is_mid_line:
            self._read_word(word)
            return
        self._unread += word
        if not self._may_be_hidden():
            self._start_line()
        elif len(self._unread) > _MAX_HIDDEN:
            self._read_unclosed_block()
        elif word.endswith("\n"):
            hidden = _FRONT_MATTER.match(self._unread) or _HIDDEN_HTML.match(self._unread)
            if hidden:
                self._reread_from(hidden.end())

    def _may_be_hidden(self) -> bool:
        if self._is_first_line and _FRONT_MATTER_START.match(self._unread):
            return True
        return self._hides_blocks and not self._fence and bool(_HIDDEN_START.match(self._unread))

    def _read_unclosed_block(self) -> None:
        """Reads what began as front matter or a comment, but is not one, as ordinary text."""
        # Otherwise each of many unclosed comments would have the rest of the text read again.
        self._hides_blocks = bool(_FRONT_MATTER_START.match(self._unread))
        self._reread_from(len(self._unread) - len(self._unread.lstrip(" \t<!+-")))

    def _reread_from(self, start: int) -> None:
        text, self._unread = self._unread[start:], ""
        self._is_first_line = False
        for word in re.findall(rf"{_WORD.pattern}|.+", text):
            self._take(word)

    def _start_line(self) -> None:
        """Reads the start of a line, if there is enough of it to tell what kind of line it is."""
        line = self._unread
        if not line.endswith("\n") and len(line) < _MAX_INLINE:
            needs_more = self._fence or self._in_table or _NEEDS_WHOLE_LINE.match(line)
            if needs_more or not _KIND_IS_KNOWN.match(line):
                return
        self._unread = ""
        self._is_first_line = self._is_first_line and not line.strip()
        if line.endswith("\n") and self._read_special_line(line):
            return
        start = next(_LINE_START.finditer(line))
        # Only a list's first item may interrupt a paragraph, as a wrapped line may start "12. ".
        is_item = start["bullet"] or start["number"] == "1" or (start["number"] and self._in_list)
        if is_item:
            self._pause(Pause.LINE)
        if start["bullet"] or start["number"]:
            self._in_list = bool(is_item) or not self._line_end
        self._read_word(line[start.end() :])

    def _read_special_line(self, line: str) -> bool:
        """Reads a whole line that is not running text, and returns whether it was such a line."""
        content = re.sub(f"^{_QUOTE_MARKS}", "", line).strip()
        if self._fence:
            if content.startswith(self._fence) and not content.strip(self._fence[0]):
                self._fence = ""
                self._pause(Pause.PARAGRAPH)
            else:
                self._pieces += [line, Pause.LINE]
        elif not content:
            self._in_table = False
            self._pause(Pause.PARAGRAPH)
            self._line_end = ""
        elif fence := _FENCE.match(content):
            self._fence = fence["fence"]
            if fence["number"]:
                self._in_list = True
                self._read_block(fence["number"], Pause.LINE)
            self._pause(Pause.PARAGRAPH)
        elif heading := _HEADING.fullmatch(content):
            self._in_list = self._in_table = False
            self._read_block(heading[1] or "", Pause.HEADING)
        elif alert := _ALERT.fullmatch(content):
            self._read_block(alert["title"] or alert["kind"].capitalize(), Pause.LINE)
        elif _RULE.fullmatch(content):  # It may also be a heading's underline.
            self._pause(Pause.HEADING)
        elif _TABLE_RULE.fullmatch(content):
            self._in_table = True
            self._pause(Pause.LINE)
        elif self._in_table or (content.startswith("|") and content.endswith("|")):
            cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", content)]
            self._read_block(", ".join(filter(None, cells)), Pause.LINE)
        else:
            return bool(_LINK_DEFINITION.fullmatch(content))
        return True

    def _read_block(self, source: str, pause: Pause) -> None:
        self._pause(pause)
        self._inline = source
        self._pause(pause)

    def _read_word(self, word: str) -> None:
        """Reads running text, and passes it on unless it is within markup that is still open."""
        word = self._without_end_of_emphasis(word)
        self._is_mid_line = not word.endswith("\n")
        self._line_end = (self._line_end + word)[-3:]
        if self._line_end.endswith(("  \n", "\\\n")):  # Markdown's two ways to keep a line break.
            self._inline += word.removesuffix("\n").removesuffix("\\")
            self._pause(Pause.LINE)
            return
        self._inline += word.replace("\n", " ")
        if has_markup(word):
            self._failed_parses = self._failed_parses + 1 if is_unfinished(self._inline) else 0
        if not self._failed_parses:
            self._flush()
        elif self._failed_parses == _MAX_PARSES or len(self._inline) > _MAX_INLINE:
            self._inline, marks = without_open_emphasis(self._inline)
            self._open_emphasis = list(dict.fromkeys(marks + self._open_emphasis))
            self._flush()

    def _without_end_of_emphasis(self, word: str) -> str:
        for mark in list(self._open_emphasis):
            word, is_closed = end_of_emphasis(mark).subn("", word, count=1)
            if is_closed:
                self._open_emphasis.remove(mark)
        return word

    def _pause(self, pause: Pause) -> None:
        self._flush()
        if pause is not Pause.LINE:
            self._open_emphasis = []
        self._pieces.append(pause)

    def _flush(self) -> None:
        first, *others = plain_text(self._inline).split("\n")
        self._pieces.append(first)
        for line in others:
            self._pieces += [Pause.LINE, line]
        self._inline = ""
        self._failed_parses = 0
