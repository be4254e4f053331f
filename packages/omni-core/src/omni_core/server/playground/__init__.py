"""The playground: one static page, which calls the same routes as any other client."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, Response

from omni_core.server.errors import ApiError

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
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
_FILES = {
    file.name: (file.read_bytes(), kind)
    for file in resources.files(__name__).iterdir()
    if (kind := _TYPES.get(PurePath(file.name).suffix))
}
_PAGE = _FILES.pop("index.html")

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> Response:
    return _response(*_PAGE)


@router.get("/playground/{name}")
async def asset(name: str) -> Response:
    if name not in _FILES:
        raise ApiError("The playground has no such file. Its page is at /.", 404)
    return _response(*_FILES[name])


def _response(content: bytes, kind: str) -> Response:
    return Response(content, headers=_HEADERS, media_type=kind)
