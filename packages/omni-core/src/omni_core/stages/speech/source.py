"""Gets the text that a request asks to have read: its prompt, or the content of its input."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from omni_core.api import InputError, Request
from omni_core.media.files import is_pipe, source_name
from omni_core.plugin.errors import summarize

MAX_TEXT_BYTES = 5_000_000
"""The largest text file. That is about 90 hours of English."""


def check_text(request: Request) -> None:
    """Refuses a request that has no text to read. A pipe is left unread, for `text_of`."""
    if request.upstream is not None:
        return
    if request.prompt or not is_pipe(request.input):
        text_of(request)


def text_of(request: Request) -> str:
    """Returns the whole text of a request that has no stage before it."""
    if request.input is None:
        if not (request.prompt or "").strip():
            raise InputError("There is no text to say. Give it with --prompt, or --input FILE.")
        return request.prompt or ""
    if request.prompt:
        raise InputError(
            "The input is a text to be read aloud, and so is the prompt. Give only one of them. "
            "This model cannot clone a voice from a recording."
        )
    name = source_name(request.input)
    data = _read(request.input)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{name} is over {MAX_TEXT_BYTES // 10**6} MB. Give its text in parts.")
    not_text = f"{name} is not UTF-8 text. Save it as plain text or Markdown, in UTF-8."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(not_text) from error
    if "\0" in text:
        raise InputError(not_text)
    if not text.strip():
        raise InputError(f"{name} is empty, so there is no text to say.")
    return text


def _read(source: Any) -> bytes:
    """Reads to just past the limit, and leaves an open file where it was."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source[: MAX_TEXT_BYTES + 1])
    if not (isinstance(source, str | os.PathLike) or hasattr(source, "read")):
        raise InputError(
            f"Give the text to read as one path, bytes or open file, not a {type(source).__name__}."
        )
    try:
        with ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                source = stack.enter_context(Path(source).expanduser().open("rb"))
            elif not is_pipe(source):
                stack.callback(source.seek, source.tell())
            data = bytearray()
            # An unbuffered pipe gives only what it has so far.
            while len(data) <= MAX_TEXT_BYTES and (piece := source.read(MAX_TEXT_BYTES + 1)):
                data += piece.encode(errors="replace") if isinstance(piece, str) else piece
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Could not read the input ({summarize(error)}). Give a UTF-8 text file, or give the "
            "text itself as the prompt."
        ) from error
    return bytes(data)
