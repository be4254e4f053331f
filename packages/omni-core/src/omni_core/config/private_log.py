"""Keeps prompts out of the log of a server, and of its worker processes.

Any library may quote a prompt in a log record, a warning, an error or a `print`, and may first
have cut it, changed its case or turned it into tokens. Searching for the prompt would miss those.
So a message keeps only the phrases that are written in the source code that produced it, and every
value that was put into it becomes "...".

It starts once a process has loaded its model, so that what goes wrong at load is shown whole.
"""

import inspect
import logging
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from types import FrameType
from typing import Any, TextIO

from omni_core.plugin.errors import OmniError, summarize

_VARIABLE = "OMNI_PRIVATE_LOG"
_OUR_SOURCE = f"{Path(__file__).parents[1]}{os.sep}"
_LEFT_OUT = "..."
_LONGEST_MESSAGE = 2000
_CALLERS_SEARCHED = 12
_SHORTEST_PHRASE = 8
_PLACEHOLDER = re.compile(r"%(?:\(\w+\))?[-#+\d.]*[a-z]|\{[^{}]*\}")
_STAGE_NOTE = re.compile(r"In stage \d+ \([\w.-]+\)\.")
_OUR_THREADS = ("omni", "AnyIO")

log = logging.getLogger("omni_core")
_started = threading.Event()
_serving_threads: list[threading.Thread] = []
"""The threads on which a user's own program has called `serve`."""
_earlier_hooks: list[tuple[Any, ...]] = []


def request() -> None:
    """Asks for a private log in this process, and in each process that it starts afterwards."""
    os.environ[_VARIABLE] = "1"


def is_requested() -> bool:
    """Returns whether this process, or one that started it, asked for a private log."""
    return os.environ.get(_VARIABLE) == "1"


def start_if_requested() -> None:
    """Makes the log private. Each process calls this between its load and its first request."""
    if not is_requested() or _started.is_set():
        return
    _started.set()
    make_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(lambda *args, **kwargs: _private(make_record(*args, **kwargs)))
    warnings.showwarning = _show_warning
    threading.excepthook = sys.unraisablehook = _show_uncaught
    sys.stdout, sys.stderr = _GuardedStream(sys.stdout), _GuardedStream(sys.stderr)


@contextmanager
def within_a_program() -> Iterator[None]:
    """Asks for a private log inside the `with` block only, and not on the program's own threads."""
    if is_requested() and not _serving_threads:  # The whole process has asked for one.
        yield
        return
    if not _serving_threads:
        request()
        _earlier_hooks.append(_hooks())
    _serving_threads.append(threading.current_thread())
    try:
        yield
    finally:
        if len(_serving_threads) == 1:
            _restore_hooks(*_earlier_hooks.pop())
            del os.environ[_VARIABLE]
            _started.clear()
        _serving_threads.remove(threading.current_thread())


def _hooks() -> tuple[Any, ...]:
    streams = sys.stdout, sys.stderr
    error_hooks = threading.excepthook, sys.unraisablehook
    return logging.getLogRecordFactory(), warnings.showwarning, error_hooks, streams


def _restore_hooks(make_record: Any, show_warning: Any, error_hooks: Any, streams: Any) -> None:
    logging.setLogRecordFactory(make_record)
    warnings.showwarning = show_warning
    threading.excepthook, sys.unraisablehook = error_hooks
    sys.stdout, sys.stderr = streams


def _may_see_prompts() -> bool:
    """Returns False on the threads of a program that has called `serve`, which are its own."""
    thread = threading.current_thread()
    is_ours = thread in _serving_threads or thread.name.startswith(_OUR_THREADS)
    return is_ours or not _serving_threads


def describe_error(error: BaseException) -> str:
    """Returns one line about an error, for the log or for a client that did not cause it."""
    if not _started.is_set():
        return summarize(error)
    for link in _chain(error):
        if summary := getattr(link, "worker_summary", None):
            return str(summary)
    return _fixed_summary(error)


def carry_description(error: BaseException, copy: BaseException) -> None:
    """Describes an error on the copy that leaves a worker, since the copy has no traceback."""
    if _started.is_set():
        vars(copy).update(worker_summary=describe_error(error), worker_trace=_trace(error))


def _private(record: logging.LogRecord) -> logging.LogRecord:
    """Returns a log record with every value that a library put into it left out."""
    if not _may_see_prompts():
        return record
    # Our own records hold no client's text, and describe errors with `describe_error`.
    if not record.pathname.startswith(_OUR_SOURCE):
        try:
            message = _fixed_phrases(record.getMessage(), _callers())
        except (TypeError, ValueError, KeyError):  # Its arguments do not fit its format.
            message = _LEFT_OUT
        record.msg, record.args = f"{message} ({record.filename}:{record.lineno})", ()
    if record.exc_info and record.exc_info[1]:
        record.exc_text = _trace(record.exc_info[1])
        record.exc_info = None
    return record


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    text = _fixed_phrases(str(message), _callers()) if _may_see_prompts() else message
    log.warning("%s: %s (%s:%d)", category.__name__, text, Path(filename).name, lineno)


def _show_uncaught(failure: "threading.ExceptHookArgs | sys.UnraisableHookArgs") -> None:
    """Logs an error that ends a thread or a finalizer."""
    if failure.exc_type is not SystemExit:
        log.error("Nothing caught this error.", exc_info=failure.exc_value)


class _GuardedStream:
    """Passes on what `logging` and omni write, and reports where any other code printed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._reported: set[tuple[str, int]] = set()

    def write(self, text: str) -> int:
        if not _may_see_prompts():
            return self._stream.write(text)
        callers = _callers()
        if not callers:  # The interpreter itself is reporting an error that nothing caught.
            return len(text)
        filename, line = callers[0].f_code.co_filename, callers[0].f_lineno
        if filename == logging.__file__ or filename.startswith(_OUR_SOURCE):
            return self._stream.write(text)
        if (filename, line) not in self._reported:  # A progress bar would fill the log.
            self._reported.add((filename, line))
            phrases = _fixed_phrases(text, callers)
            log.warning("Printed: %s (%s:%d)", phrases, Path(filename).name, line)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _trace(error: BaseException) -> str:
    """Returns a traceback in Python's own layout. Its lines of source code hold no values."""
    parts = []
    for link in reversed(_chain(error)):
        if worker_trace := getattr(link, "worker_trace", None):
            parts.append(f"In its worker:\n{worker_trace}")
            continue
        frames = "".join(traceback.format_tb(link.__traceback__))
        notes = filter(_STAGE_NOTE.fullmatch, getattr(link, "__notes__", ()))
        ending = "\n".join([_fixed_summary(link), *notes])
        parts.append(f"Traceback (most recent call last):\n{frames}{ending}")
    return "\nThat led to:\n".join(parts)


def _chain(error: BaseException) -> list[BaseException]:
    """Returns the error, and then each one that led to it."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return chain


def _fixed_summary(error: BaseException) -> str:
    """Returns one line about an error, with only the words that its source code holds."""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return f"{type(error).__name__}: {os.strerror(error.errno)}"
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    phrases = _fixed_phrases(str(error), frames[-_CALLERS_SEARCHED:])
    if isinstance(error, OmniError) and phrases != _LEFT_OUT:
        return phrases
    return f"{type(error).__name__}: {phrases}" if phrases else type(error).__name__


def _callers() -> list[FrameType]:
    """Returns the nearest frames that are outside this file, innermost first."""
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outside = (frame for frame in stack if frame.f_code.co_filename != __file__)
    return list(islice(outside, _CALLERS_SEARCHED))


def _fixed_phrases(text: str, frames: Iterable[FrameType]) -> str:
    """Keeps the parts of the text that are string literals in these frames' code."""
    text = " ".join(text[:_LONGEST_MESSAGE].split())
    is_fixed = [False] * len(text)
    for phrase in _phrases_in(frames):
        for match in re.finditer(f" ?{re.escape(phrase)} ?", text):
            is_fixed[match.start() : match.end()] = [True] * len(match[0])
    pieces = []
    for is_kept, run in groupby(range(len(text)), key=lambda index: is_fixed[index]):
        pieces.append("".join(text[index] for index in run) if is_kept else _LEFT_OUT)
    return "".join(pieces)


def _phrases_in(frames: Iterable[FrameType]) -> set[str]:
    """Returns the phrases between the placeholders of the string literals in these frames' code."""
    literals: set[str] = set()
    for frame in frames:
        literals.update(value for value in frame.f_code.co_consts if isinstance(value, str))
    phrases = set()
    for literal in literals:
        for piece in _PLACEHOLDER.split(literal):
            words = piece.split()
            phrase = " ".join(words)
            # A single word, or a few letters, could match inside a prompt and give that part away.
            if len(words) > 1 and len(phrase) >= _SHORTEST_PHRASE:
                phrases.add(phrase)
    return phrases
