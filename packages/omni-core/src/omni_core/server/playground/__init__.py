"""Serves the playground: one static page, which calls the same routes as any other client."""

from contextlib import suppress
from pathlib import Path, PurePath

from fastapi import APIRouter, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from omni_core.server.errors import ApiError
from omni_core.server.playground.offers import describe_offers
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Served

_PAGE = "index.html"
# Only these files are served. The types are stated, since the system's table of them varies.
_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser then refuses to parse a string as markup.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-cache",  # The files of two releases must not be mixed.
}


class _PlaygroundFiles(StaticFiles):
    def is_not_modified(self, response_headers: Headers, request_headers: Headers) -> bool:
        """Always sends the file. Its ETag is only its size and time, which releases may share."""
        return False


# Some installers make each file a symlink into their cache.
_files = _PlaygroundFiles(directory=Path(__file__).parent, follow_symlink=True)
router = APIRouter(include_in_schema=False)


@router.get("/")
async def page(request: Request) -> Response:
    """Sends the playground's page."""
    return await _send_file(_PAGE, request)


@router.get("/playground/{name}")
async def asset(name: str, request: Request) -> Response:
    """Sends one of the page's scripts, its style sheet or its icon."""
    if name != _PAGE and PurePath(name).suffix in _TYPES:
        with suppress(HTTPException):  # There is no such file.
            return await _send_file(name, request)
    raise ApiError("The playground has no such file. Its page is at /.", 404)


@router.get("/v1/omni/playground")
async def offers(service: Served) -> JsonResponse:
    """Tells the page which panels and fields to offer. Unlike its files, this needs the API key."""
    return JsonResponse(describe_offers(service))


async def _send_file(name: str, request: Request) -> Response:
    response = await _files.get_response(name, request.scope)
    response.headers.update({**_HEADERS, "Content-Type": _TYPES[PurePath(name).suffix]})
    return response
