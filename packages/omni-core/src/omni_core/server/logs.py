"""Logs one line for each record, with its request's id. No client's text can start a new line."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

log = logging.getLogger("omni_core.server")
request_id: ContextVar[str] = ContextVar("request_id", default="-")

_MAX_LINE_LENGTH = 2000


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = _printable(record.getMessage())
        lines = [f"{self.formatTime(record)} {record.levelname} [{request_id.get()}] {message}"]
        trace = self.formatException(record.exc_info) if record.exc_info else record.exc_text
        if trace:
            lines += map(_printable, trace.split("\n"))
        return "\n    ".join(lines)


def _printable(text: str) -> str:
    text = text[:_MAX_LINE_LENGTH]
    return text if text.isprintable() else "".join(ascii(character)[1:-1] for character in text)


@contextmanager
def configured(debug: bool) -> Iterator[None]:
    """Sends omni's and uvicorn's logs to stderr in the block. With `debug`, uvicorn says more."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # The client is told instead.
    with ExitStack() as restore:
        for name, level in (("omni_core", logging.INFO), ("uvicorn", logging.WARNING)):
            logger = logging.getLogger(name)
            restore.callback(logger.removeHandler, handler)
            restore.callback(logger.setLevel, logger.level)
            restore.callback(setattr, logger, "propagate", logger.propagate)
            logger.addHandler(handler)
            logger.setLevel(logging.INFO if debug else level)
            logger.propagate = False
        yield
