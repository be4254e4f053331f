"""Parses a method's source text, from any thread."""

import ast
import textwrap
import threading

# Before Python 3.11.8, two threads that parse at once may raise SystemError.
_PARSING = threading.Lock()


def parse_method(source: str) -> ast.Module:
    """Returns the syntax tree of source text that is indented as in its class."""
    with _PARSING:
        return ast.parse(textwrap.dedent(source))
