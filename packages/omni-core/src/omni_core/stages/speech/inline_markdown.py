"""Removes the markup within a paragraph of Markdown, and keeps what only looks like markup."""

import re

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.token import Token

_PARSER = MarkdownIt("commonmark").enable("strikethrough")
_MARKUP = re.compile(r"[*_~`\[\]<>&\\){}]")
_CODE_SPAN = r"(?P<code>(?P<ticks>`+).*?(?P=ticks))"
# CommonMark would take these for markup, and make "234" of 2*3*4 and "fi" of f[i](x).
_NOT_MARKUP = re.compile(
    rf"{_CODE_SPAN}|(?<=[\w)])\*(?=[\w(])|(?<=\d)\*\*(?=\d)|(?<=[A-Za-z0-9])\[(?!\^)", re.ASCII
)
_FOOTNOTE_MARK = r"\[\^[\w-]+\](?![*+{])"
# A reference's definition usually comes later, so the parser cannot know that this is a link.
_REFERENCE_LINK = r"(?<![\w\]\\])!?\[(?P<label>[^\[\]]*[^\W\d][^\[\]]*)\]\[[^\[\]]*\]"
_REFERENCES = re.compile(rf"{_CODE_SPAN}|{_FOOTNOTE_MARK}|{_REFERENCE_LINK}")
ATTRIBUTES = r"""\{:? ?(?:(?:[.#][\w-]++|[\w-]++=(?:"[^"]*"|[^\s}]++)) ?)++\}"""
"""Pandoc and others allow these after a heading, a link or a picture: {#id .class width=50%}."""
_LINK_ATTRIBUTES = re.compile(rf"{_CODE_SPAN}|(?P<target>\]\([^()]*\)){ATTRIBUTES}")
# CommonMark does not see emphasis whose mark is between punctuation and a letter: **Note:**Text.
_TIGHT_EMPHASIS = re.compile(
    rf"{_CODE_SPAN}|(?<![\\*])(?P<mark>\*{{2,3}}|\*(?=\w)|~~(?!~))"
    r"(?P<words>[^\s*][^*]*?)(?<![\s\\(])(?P=mark)(?!\*)"
)
_EMPHASIS_START = re.compile(rf"{_CODE_SPAN}|(?<![\w\\*])(?P<mark>[*_]{{1,3}}|~~)(?=[^\s*_~])")
_OPENER = re.compile(
    r"`|(?:(?<![A-Za-z\d])\*|(?<!\w)(?:_|~~))[^\s*_~]"  # Chinese has no space before emphasis.
    r"|\[[^\]]*$|\]\([^)]*$|<[A-Za-z!][^>]*$|\S\{[^}]*$"
)

_BREAKING_TAGS = {*block_names, "br", "pre"}
_INLINE_TAGS = {
    *("a", "abbr", "b", "big", "cite", "code", "del", "em", "font", "i", "img", "ins", "kbd"),
    *("mark", "picture", "q", "s", "samp", "small", "span", "strike", "strong", "sub", "sup"),
    *("tt", "u", "var", "wbr"),
    *("audio", "bdi", "button", "canvas", "dfn", "noscript", "ruby", "svg", "textarea", "video"),
}
_TAG_NAME = re.compile(r"</?([\w-]*)")
# "a <b and c> d" and List<String> are valid HTML too. Only a real tag has a slash or a value.
_SIGN_OF_A_TAG = re.compile(r"""^</|/>$|=\s*["']|^<[\w-]+\s+[\w:-]+=""")
_BARE_TAG = re.compile(r"<\w+(?:\s+(?:autoplay|controls|disabled|hidden|loop|muted|open))*\s*>")
_ALT_TEXT = re.compile(r"""\salt\s*=\s*(["'])(.*?)\1""")


def has_markup(source: str) -> bool:
    """Returns whether a text has any character that can open or close markup."""
    return bool(_MARKUP.search(source))


def is_unfinished(source: str) -> bool:
    """Returns whether a text opens emphasis, code, a link or a tag that it does not close."""
    tokens = _tokens(source)
    # Markup that is closed has tokens of its own. The letter stands in for it.
    leftovers = "".join(token.content if token.type == "text" else "x" for token in tokens)
    return bool(_OPENER.search(leftovers))


def plain_text(source: str) -> str:
    """Returns the words that a reader would see. HTML's breaks and blocks become newlines."""
    return _text_of(_tokens(source)) if has_markup(source) else source


def without_open_emphasis(source: str) -> tuple[str, list[str]]:
    """Returns a text without the marks of emphasis that it leaves open, and those marks."""
    marks = []
    for start in reversed(list(_EMPHASIS_START.finditer(source))):
        mark = start["mark"]
        if mark and not end_of_emphasis(mark).search(source, start.end()):
            marks.append(mark)
            source = source[: start.start()] + source[start.end() :]
    return source, marks


def end_of_emphasis(mark: str) -> re.Pattern[str]:
    """Returns a pattern for the mark that closes the emphasis which `mark` opened."""
    closing = mark[::-1]
    return re.compile(rf"(?<![\s\\{closing[0]}]){re.escape(closing)}(?![A-Za-z\d{closing[-1]}])")


def _tokens(source: str) -> list[Token]:
    source = _NOT_MARKUP.sub(lambda match: match["code"] or re.escape(match[0]), source)
    source = _REFERENCES.sub(lambda match: match["code"] or match["label"] or "", source)
    source = _LINK_ATTRIBUTES.sub(lambda match: match["code"] or match["target"], source)
    source = _TIGHT_EMPHASIS.sub(lambda match: match["code"] or match["words"], source)
    return _PARSER.parseInline(source)[0].children or []


def _text_of(tokens: list[Token]) -> str:
    pieces = []
    for token in tokens:
        if token.type == "image":
            pieces.append(_text_of(token.children or []))
        elif token.type == "html_inline":
            pieces.append(_text_of_html(token.content))
        else:
            pieces.append(token.content)
    return "".join(pieces)


def _text_of_html(html: str) -> str:
    if html.lower().startswith(("<!--", "<!doctype")):
        return ""
    name = next(_TAG_NAME.finditer(html))[1].lower()
    is_known = name in _BREAKING_TAGS or name in _INLINE_TAGS
    if not (_SIGN_OF_A_TAG.search(html) or (is_known and _BARE_TAG.fullmatch(html))):
        return f" {html[1:-1]} "  # As in List<String>, or a placeholder such as <name>.
    if name in _BREAKING_TAGS:
        return "\n"
    alt_text = _ALT_TEXT.search(html)
    return alt_text[2] if alt_text else ""
