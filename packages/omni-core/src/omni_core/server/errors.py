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
from omni_core.runtime.executors.base import (
    BusyError,
    StageAsleepError,
    StageError,
    StageUnavailableError,
    StillBusyError,
    WakeError,
)
from omni_core.server.logs import log, request_id

_MAX_MESSAGE_LENGTH = 2000
_UNION_MEMBER = re.compile(r"\[|^(str|int|float|bool|constrained-\w+)$")
"""Matches the names that pydantic adds to an error's location for the members of a union."""
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class ApiError(OmniError):
    """An ApiError is a failure as a client is told it: a status, a message and a code."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        """`param` names the request's field that is at fault."""
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = dict(_HEADERS.get(status, {}))

    def body(self) -> dict[str, Any]:
        """Returns the error as JSON, in OpenAI's shape."""
        usual_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": str(self)[:_MAX_MESSAGE_LENGTH],
            "type": _ERROR_TYPES.get(self.status, usual_type),
            "param": None if self.param is None else self.param[:_MAX_MESSAGE_LENGTH],
            "code": self.code,
        }
        return {"error": error}


def shutting_down() -> ApiError:
    """Returns the error for work that is refused or cut short while the server drains."""
    return ApiError("The server is shutting down. Try again shortly.", 503, "shutting_down")


def api_error(error: BaseException) -> ApiError:
    """Returns what a client is told about any exception. It logs those that are our fault."""
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            return ApiError(summarize(error), code="context_length_exceeded")
        case InputError():
            return ApiError(summarize(error))
        case BusyError():
            return ApiError(summarize(error), 429, "queue_full")
        case StageAsleepError():
            return ApiError(summarize(error), 503, "stage_asleep")
        case StillBusyError():
            return ApiError(summarize(error), 409, "stage_busy")
        case WakeError():
            log.error("%s", describe_error(error))
            return ApiError(summarize(error), 503, "wake_failed")
        case StageUnavailableError():
            return ApiError(summarize(error), 503, "stage_down")
        case RequestValidationError():
            # FastAPI starts each location with "body" or "query".
            problems = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()]
            return _invalid_request(problems)
        case ValidationError():
            return _invalid_request(error.errors())
        case HTTPException():
            message = f"{error.detail.rstrip('.')}. See /openapi.json."
            converted = ApiError(message, error.status_code)
            converted.headers = dict(error.headers or {})
            return converted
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


def _invalid_request(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    # In a union, the deepest problem is that of the member that came closest.
    problem = max(problems, key=lambda problem: len(problem["loc"]))
    if problem["type"] == "json_invalid":
        return ApiError(f"The body is not JSON ({problem['ctx']['error']}). Send one JSON object.")
    param = ".".join(str(key) for key in problem["loc"] if not _UNION_MEMBER.search(str(key)))
    if not param:
        return ApiError("The body must be one JSON object, with Content-Type: application/json.")
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):  # An option's declaration has worded it.
        return ApiError(str(cause), param=param)
    if problem["type"] == "extra_forbidden":
        return ApiError(f"`{param}`: This server does not take it. Leave it out.", param=param)
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return ApiError(f"`{param}`: {message}.", param=param)
