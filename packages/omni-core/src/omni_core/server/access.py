"""Decides who may call: checks the API key, and keeps other sites' pages out."""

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


def check_access(connection: HTTPConnection, settings: ServerSettings) -> None:
    """Raises a 403 for a foreign host name or origin, and a 401 for a missing or wrong key."""
    path = connection.scope["path"]
    host = connection.headers.get("host", "").lower()
    origin = connection.headers.get("origin", "").lower()
    # A site can point a name of its own at this address, and is then of the same origin.
    if settings.api_key is None and not _is_allowed_host(host, settings):
        raise ApiError(
            f"This server does not answer to the name {host!r:.300}. Start it with that "
            f"--allow-host, or with a key in {KEY_VARIABLE}.",
            403,
            "host_not_allowed",
        )
    if _is_from_another_site(connection, host, origin) and origin not in settings.allow_origin:
        raise ApiError(
            "Another site's page may not call this server. Start it with that --allow-origin.",
            403,
            "origin_not_allowed",
        )
    is_public = path in ("/", "/health") or path.startswith("/playground/")
    if not is_public and not has_key(connection, settings):
        raise ApiError(
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            401,
            "invalid_api_key",
        )


def check_operator(connection: HTTPConnection, settings: ServerSettings) -> None:
    """Raises a 403 unless a client that passed `check_access` may also stop the service.

    No other site's page may, and without a key only a client on this machine may.
    """
    host = connection.headers.get("host", "").lower()
    if _is_from_another_site(connection, host, connection.headers.get("origin", "").lower()):
        raise ApiError(
            "Another site's page may not call this route, even with --allow-origin. Call it from "
            "a program.",
            403,
            "origin_not_allowed",
        )
    if settings.api_key is None and not _is_on_this_machine(connection):
        raise ApiError(
            "Without an API key, only a client on the server's own loopback may call this route. "
            f"Start the server with a key in {KEY_VARIABLE}.",
            403,
            "api_key_required",
        )


def has_key(connection: HTTPConnection, settings: ServerSettings) -> bool:
    """Says whether the client gave the right API key, or the server needs none."""
    if settings.api_key is None:
        return True
    expected = settings.api_key.encode()
    return any(hmac.compare_digest(key.encode(), expected) for key in _offered_keys(connection))


def _offered_keys(connection: HTTPConnection) -> list[str]:
    keys = []
    for protocol in connection.scope.get("subprotocols", ()):
        if protocol.startswith(KEY_PROTOCOL):
            key = protocol.removeprefix(KEY_PROTOCOL)
            keys += [key, unquote(key)]  # A subprotocol has no "=" or "/", unless escaped.
            break  # Only the first counts, so one request cannot try many keys.
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token.strip())
    return keys


def _is_from_another_site(connection: HTTPConnection, host: str, origin: str) -> bool:
    site = connection.headers.get("sec-fetch-site")
    if origin:
        return site != "same-origin" and origin not in (f"http://{host}", f"https://{host}")
    # Another site may link to the playground's page.
    return site in ("cross-site", "same-site") and connection.scope["path"] != "/"


def _is_on_this_machine(connection: HTTPConnection) -> bool:
    """Behind a proxy on this machine, uvicorn gives the address in X-Forwarded-For."""
    with suppress(ValueError):
        address = ipaddress.ip_address(connection.client.host if connection.client else "")
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return False


def _is_allowed_host(host: str, settings: ServerSettings) -> bool:
    """Accepts the configured names, and those no other site can own: addresses and dotless ones."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        names = (*settings.allow_host, settings.host.lower(), socket.gethostname().lower())
        if "." in name and not name.endswith(".localhost") and name not in names:
            ipaddress.ip_address(name)  # It raises for anything but an address.
        return True
    return False
