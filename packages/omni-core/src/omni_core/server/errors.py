"""Turns any failure into a status and an error in OpenAI's shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from omni_core.api import InputError, OmniError
from omni_core.config.private_log import describe_error
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.runtime.executors.base import BusyError, StageError, UnavailableError
from omni_core.server.logs import log, request_id

_LONGEST = 2000
_MEMBER = re.compile(r"\[|^(str|int|float|bool|constrained-\w+)$")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(OmniError):
    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            503: {"Retry-After": "5"},
        }.get(status, {})

    def body(self) -> dict[str, Any]:
        other = "server_error" if self.status >= 500 else "invalid_request_error"
        message, kind = str(self)[:_LONGEST], _TYPES.get(self.status, other)
        param = self.param and self.param[:_LONGEST]
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down. Try again shortly.", 503, "shutting_down")


def api_error(error: BaseException) -> ApiError:
    """Logs those that are the server's fault."""
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            return ApiError(summarize(error), code="context_length_exceeded")
        case InputError():
            return ApiError(summarize(error))
        case BusyError():
            return ApiError(summarize(error), 429, "queue_full")
        case UnavailableError():
            return ApiError(summarize(error), 503, "stage_down")
        case RequestValidationError():
            return _invalid([{**own, "loc": own["loc"][1:]} for own in error.errors()])
        case ValidationError():
            return _invalid(error.errors())
        case HTTPException():
            found = ApiError(f"{error.detail.rstrip('.')}. See /openapi.json.", error.status_code)
            found.headers = dict(error.headers or {})
            return found
        case OmniError():
            has_trace = isinstance(error, StageError) and hasattr(error.__cause__, "__notes__")
            log.error("%s", describe_error(error), exc_info=error if has_trace else None)
            return ApiError(summarize(error), 500)
    log.error("%s", describe_error(error), exc_info=error)
    return ApiError(
        f"The request failed with {type(error).__name__}. The server's log has the cause, under "
        f"the id {request_id.get()}.",
        500,
    )


def _invalid(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    problem = max(problems, key=lambda own: len(own["loc"]))  # Of a union, the nearest fit.
    # A union's members add their own names to the place.
    parts = [str(own) for own in problem["loc"] if not _MEMBER.search(str(own))]
    if problem["type"] == "json_invalid":
        return ApiError(f"The body is not JSON ({problem['ctx']['error']}). Send one JSON object.")
    if not parts:
        return ApiError("The body must be one JSON object, with Content-Type: application/json.")
    param, message = ".".join(parts), problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "This server does not take it. Leave it out"
    return ApiError(f"`{param}`: {message.rstrip('.')}.", param=param)
