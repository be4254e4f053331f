"""Media from a client: an upload, a data URI, or a URL on a host that the operator allows."""

import asyncio
import base64
from urllib.parse import unquote_to_bytes

import httpx2
from PIL import Image
from starlette.datastructures import UploadFile

from omni_core.api import InputError
from omni_core.config.server import ServerSettings
from omni_core.config.values import in_bytes
from omni_core.media.images import TooManyPixelsError, decode_image, image_size
from omni_core.server.errors import ApiError
from omni_core.server.service import Service

FETCH_SECONDS = 20
MAX_REDIRECTS = 5


async def media_bytes(service: Service, source: UploadFile | str, param: str) -> bytes:
    if not isinstance(source, str):
        return await source.read()
    scheme = source[:8].partition(":")[0].lower()
    if scheme == "data":
        kind, _, payload = source.partition(",")
        if kind.lower().endswith(";base64"):
            return await from_base64(payload, param)
        return await asyncio.to_thread(unquote_to_bytes, payload.encode(errors="replace"))
    if scheme not in ("http", "https"):
        raise ApiError(f"`{param}` must be an upload, a data URI or a URL.", param=param)
    try:
        async with asyncio.timeout(FETCH_SECONDS):
            return await _fetch(service.settings, source, param)
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError, OverflowError) as error:
        raise ApiError(
            f"Could not fetch `{param}` ({type(error).__name__}). Check its URL, or upload it.",
            param=param,
        ) from error


async def from_base64(text: str, param: str) -> bytes:
    """Line breaks, missing padding and the URL-safe alphabet are accepted."""

    def decode() -> bytes:
        plain = "".join(text.split()).rstrip("=")
        return base64.b64decode(plain + "=" * (-len(plain) % 4), b"-_", validate=True)

    try:
        return decode() if len(text) < 2**18 else await asyncio.to_thread(decode)
    except ValueError:
        raise ApiError(f"`{param}` is not base64. Encode the file whole.", param=param) from None


async def picture(service: Service, source: UploadFile | str, param: str) -> Image.Image:
    """Upright and in sRGB, with its transparency. Its size is checked from its header."""
    data = await media_bytes(service, source, param)
    try:
        width, height = await asyncio.to_thread(image_size, data)
        service.check_limit("max_pixels", width * height, param)
        service.hold_pixels(width * height)
        return await asyncio.to_thread(decode_image, data)
    except ApiError:
        raise
    except TooManyPixelsError:
        message = f"`{param}` has too many pixels (--max-pixels). Send a smaller picture."
        raise ApiError(message, code="limit_exceeded", param=param) from None
    except Exception as error:  # Pillow raises many kinds for a damaged file.
        message = f"`{param}` is damaged, or not a picture. Send a PNG, JPEG or WebP."
        raise ApiError(message, param=param) from error


async def reference(service: Service, source: UploadFile | str, param: str) -> bytes:
    """A picture, a video or a sound, which its stage decodes. A picture's size is checked here."""
    data = await media_bytes(service, source, param)
    try:
        width, height = await asyncio.to_thread(image_size, data)
    except InputError:  # It is not a picture, or its stage will say what is wrong with it.
        return data
    service.check_limit("max_pixels", width * height, param)
    return data


async def _fetch(settings: ServerSettings, address: str, param: str) -> bytes:
    url = _allowed(settings, httpx2.URL(address), param)
    # Compression is declined, since a small answer could then fill the memory.
    plain = {"Accept-Encoding": "identity"}
    client = await asyncio.to_thread(httpx2.AsyncClient, headers=plain, timeout=FETCH_SECONDS)
    async with client:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if not response.has_redirect_location:
                    return await _content(response, settings.max_body_size, param)
                url = _allowed(settings, url.join(response.headers["location"]), param)
    raise ApiError(f"`{param}` redirects over {MAX_REDIRECTS} times. Upload it.", param=param)


def _allowed(settings: ServerSettings, url: httpx2.URL, param: str) -> httpx2.URL:
    """A host that is allowed with no port is allowed on its scheme's own port only."""
    host, usual = url.netloc.decode().lower(), {"http": 80, "https": 443}.get(url.scheme)
    names = {host, f"{host}:{usual}"} if url.port is None else {host}
    if usual is None or not names & set(settings.allow_media_host):
        raise ApiError(
            f"`{param}` leads to {host!r:.300}, from which this server fetches nothing. Send an "
            "upload or a data URI, or start the server with that --allow-media-host.",
            code="host_not_allowed",
            param=param,
        )
    return url


async def _content(response: httpx2.Response, most: int, param: str) -> bytes:
    if response.status_code != 200:
        message = f"The URL of `{param}` answered {response.status_code}. Check it, or upload it."
        raise ApiError(message, param=param)
    content = bytearray()
    async for piece in response.aiter_raw():
        content += piece
        if len(content) > most:
            message = f"`{param}` is over --max-body-size, {in_bytes(most, True)}. Send less."
            raise ApiError(message, 413, "request_too_large", param)
    return bytes(content)
