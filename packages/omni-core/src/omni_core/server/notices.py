"""Carries the stages' notices to HTTP clients."""

from collections.abc import Iterable

from omni_core.api import Notice

SPEECH_TRUNCATED = "speech_truncated"
"""The code of a talker's notice that its speech was cut at its limit."""


def notices_field(notices: Iterable[Notice]) -> dict[str, list[dict[str, str]]]:
    """Returns what to merge into a JSON answer or a stream's last event, which may be nothing."""
    # The samples of one request often raise the same notice, which is worth saying only once.
    distinct = dict.fromkeys((notice.code, notice.message) for notice in notices)
    listed = [{"code": code, "message": message} for code, message in distinct]
    return {"notices": listed} if listed else {}


def notices_header(notices: Iterable[Notice]) -> dict[str, str]:
    """Returns what to merge into the headers of a binary answer, which may be nothing."""
    codes = dict.fromkeys(notice.code for notice in notices)
    return {"X-Omni-Notices": ",".join(codes)} if codes else {}
