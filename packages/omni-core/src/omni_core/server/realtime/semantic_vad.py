"""Serves a request for `semantic_vad` with the voice detector, which listens only for silence."""

from typing import Any

from omni_core.api import Notice
from omni_core.server.errors import ApiError
from omni_core.server.realtime.events import merged

_SILENCE_MS = {"low": 1200, "medium": 600, "high": 300, "auto": 600}
"""For each `eagerness`, the silence that ends a turn."""
_SUBSTITUTED = Notice(
    code="semantic_vad_substituted",
    message="`semantic_vad` is served by `server_vad`, with `eagerness` as `silence_duration_ms`. "
    "A turn ends at a pause, whatever was said.",
)


def replace_semantic_vad(changes: dict[str, Any]) -> tuple[dict[str, Any], list[Notice]]:
    """Returns a session's changes with `server_vad` for any `semantic_vad`, and a notice of it."""
    match changes:
        case {"audio": {"input": {"turn_detection": {"type": "semantic_vad", **fields}}}}:
            eagerness = fields.pop("eagerness", "auto")
        case _:
            return changes, []
    if not isinstance(eagerness, str) or eagerness not in _SILENCE_MS:
        raise ApiError(
            f"`eagerness` cannot be {eagerness!r:.80}. Give one of: {', '.join(_SILENCE_MS)}.",
            param="session.audio.input.turn_detection.eagerness",
        )
    detection = {"type": "server_vad", "silence_duration_ms": _SILENCE_MS[eagerness], **fields}
    without_detection = merged(changes, {"audio": {"input": {"turn_detection": None}}})
    replaced = merged(without_detection, {"audio": {"input": {"turn_detection": detection}}})
    return replaced, [_SUBSTITUTED]
