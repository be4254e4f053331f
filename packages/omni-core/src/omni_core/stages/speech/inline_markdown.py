"""Removes the markup within a paragraph of Markdown, and keeps what only looks like markup."""

import re

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.token import Token

_PARSER = MarkdownIt("commonmark").enable("strikethrough")
_MARKUP = re.compile(r"[*_~`\[\]<>&\\)]")
_CODE_SPAN = r"(?P<code>(?P<ticks>`+).*?(?P=ticks))"
# CommonMark would take these for markup, and make "234" of 2*3*4 and "fi" of f[i](x).
_NOT_MARKUP = re.compile(
    rf"{_CODE_SPAN}|(?<=[\w)])\*(?=[\w(])|(?<=\d)\*\*(?=\d)|(?<=[A-Za-z0-9])\[(?!\^)", re.ASCII
)
_FOOTNOTE_MARK = r"\[\^[\w-]+\](?![*+{])"
# A reference's definition usually comes later, so the parser cannot know that this is a link.
_REFERENCE_LINK = r"(?<![\w\]\\])!?\[(?P<label>[^\[\]]*[^\W\d][^\[\]]*)\]\[[^\[\]]*\]"
_REFERENCES = re.compile(rf"{_CODE_SPAN}|{_FOOTNOTE_MARK}|{_REFERENCE_LINK}")
_OPENER = re.compile(r"`|(?<!\w)(?:[*_]|~~)[^\s*_~]|\[[^\]]*$|\]\([^)]*$|<[A-Za-z!][^>]*$")

_BREAKING_TAGS = {*block_names, "br", "pre"}
_INLINE_TAGS = {
    *("a", "abbr", "b", "big", "cite", "code", "del", "em", "font", "i", "img", "ins", "kbd"),
    *("mark", "picture", "q", "s", "samp", "small", "span", "strike", "strong", "sub", "sup"),
    *("tt", "u", "var", "wbr"),
}
# Attributes must have values, since "a <b and c> d" is valid HTML too.
_TAG = re.compile(r"""</?(\w+)(?:\s+[\w:-]+\s*=\s*(?:"[^"]*"|'[^']*'|[^\s>]+)|\s+open)*\s*/?>""")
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


def _tokens(source: str) -> list[Token]:
    source = _NOT_MARKUP.sub(lambda match: match["code"] or re.escape(match[0]), source)
    source = _REFERENCES.sub(lambda match: match["code"] or match["label"] or "", source)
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
    tag = _TAG.fullmatch(html)
    name = tag[1].lower() if tag else ""
    if name in _BREAKING_TAGS:
        return "\n"
    if name not in _INLINE_TAGS:  # As in List<String>, or a placeholder such as <name>.
        return f" {html[1:-1]} "
    alt_text = _ALT_TEXT.search(html)
    return alt_text[2] if alt_text else ""
