"""Reads the examples out of the user docs, so that tests run what a user would copy."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


class Example(NamedTuple):
    page: str
    text: str


def blocks(language):
    """Every fenced block in that language."""
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [
        Example(str(page.relative_to(ROOT)), text)
        for page in PAGES
        for text in fence.findall(page.read_text())
    ]


def block(language, page, containing):
    """The text of the only block on that page that contains those words."""
    (text,) = (text for name, text in blocks(language) if name == page and containing in text)
    return text


def commands(script):
    """The arguments of each `omni` command in a shell example."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True) if "omni " in line else []
        if "omni" in words:
            arguments = words[words.index("omni") + 1 :]
            ends = [i for i, word in enumerate(arguments) if word in ("<", ">", "|", "&&")]
            yield arguments[: ends[0]] if ends else arguments
