"""Who may call: the API key, and the rules that keep other sites' pages out."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from starlette.requests import HTTPConnection

from omni_core.config.server import KEY_VARIABLE, ServerSettings
from omni_core.server.errors import ApiError

KEY_PROTOCOL = "openai-insecure-api-key."
"""A browser's WebSocket can send no header, so OpenAI's clients give the key as a subprotocol."""


def is_page(path: str) -> bool:
    return path == "/" or path.startswith("/playground/")


def check_access(connection: HTTPConnection, settings: ServerSettings) -> None:
    headers, path = connection.headers, connection.scope["path"]
    host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
    # A site can point a name of its own at this address, and is then of the same origin.
    if settings.api_key is None and not _is_ours(host, settings):
        raise ApiError(
            f"This server does not answer to the name {host!r:.300}. Start it with that "
            f"--allow-host, or with a key in {KEY_VARIABLE}.",
            403,
            "host_not_allowed",
        )
    site = headers.get("sec-fetch-site")
    is_own = site == "same-origin" or origin in (f"http://{host}", f"https://{host}")
    is_foreign = not is_own if origin else site in ("cross-site", "same-site") and path != "/"
    if is_foreign and origin not in settings.allow_origin:
        raise ApiError(
            "Another site's page may not call this server. Start it with that --allow-origin.",
            403,
            "origin_not_allowed",
        )
    if not (is_page(path) or path == "/health" or has_key(connection, settings)):
        raise ApiError(
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            401,
            "invalid_api_key",
        )


def has_key(connection: HTTPConnection, settings: ServerSettings) -> bool:
    """True too where none is needed."""
    if settings.api_key is None:
        return True
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    protocols = connection.scope.get("subprotocols", ())
    keys = [own.removeprefix(KEY_PROTOCOL) for own in protocols if own.startswith(KEY_PROTOCOL)]
    keys = [*keys[:1], *map(unquote, keys[:1])]  # A subprotocol has no "=" or "/", unless escaped.
    keys += [token.strip()] if scheme.lower() == "bearer" else []
    return any(hmac.compare_digest(key.encode(), settings.api_key.encode()) for key in keys)


def _is_ours(host: str, settings: ServerSettings) -> bool:
    """No other site can own an address, or a name with no dot."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        names = (*settings.allow_host, settings.host.lower(), socket.gethostname().lower())
        if "." in name and not name.endswith(".localhost") and name not in names:
            ipaddress.ip_address(name)
        return True
    return False
