"""Takes the server's address before the model loads, so that a busy port is refused at once."""

import ipaddress
import socket

from omni_core.config.server import KEY_VARIABLE, ServerSettings
from omni_core.plugin import InputError


def bind(settings: ServerSettings) -> socket.socket:
    """Returns a bound socket that does not listen yet, so clients are refused while models load."""
    host = settings.host.strip("[]")
    listener = None
    try:
        candidates = socket.getaddrinfo(host, settings.port, type=socket.SOCK_STREAM)
        # IPv4 has the lowest family number, so it is preferred.
        family, socket_type, protocol, _, address = min(candidates, key=lambda info: info[0])
        _refuse_unless_protected(settings, str(address[0]))
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise cannot_listen(settings, error) from None
    return listener


def cannot_listen(settings: ServerSettings, error: Exception) -> InputError:
    """Returns the error for an address that cannot be used."""
    cause = getattr(error, "strerror", error)
    return InputError(
        f"Cannot listen on {settings.host}:{settings.port} ({cause}). Change --host or --port."
    )


def url_of(listener: socket.socket) -> str:
    """Returns the URL at which a bound socket is reached."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _refuse_unless_protected(settings: ServerSettings, address: str) -> None:
    if ipaddress.ip_address(address).is_loopback or settings.api_key or settings.allow_no_key:
        return
    raise InputError(
        f"With --host {settings.host} and no key, anyone who can reach this machine could use the "
        f"server, and read or delete its videos. Set {KEY_VARIABLE}, or give --allow-no-key if "
        "something else keeps strangers out."
    )
