"""Receives a client's media: an upload, a data URI, or a URL on a host that is allowed."""

import asyncio
import base64
import io
from urllib.parse import unquote_to_bytes

import httpx2
from PIL import Image
from starlette.datastructures import UploadFile

from omni_core.api import InputError
from omni_core.config.server import ServerSettings
from omni_core.config.values import format_bytes
from omni_core.media.images import TooManyPixelsError, decode_image, image_size, shrink_image
from omni_core.server.errors import ApiError
from omni_core.server.service import Service

FETCH_SECONDS = 20
MAX_REDIRECTS = 5
_INLINE_DECODE_LENGTH = 2**18
"""Longer base64 is decoded on a thread, so that it does not hold up other requests."""
_DEFAULT_MAX_INPUT_PIXELS = 8192**2  # It has room for a 50-megapixel photo.
_DEFAULT_PORTS = {"http": 80, "https": 443}


def source_of(value: object, param: str) -> UploadFile | str:
    """Returns the upload, data URI or URL in a field, which may be OpenAI's {"image_url": ...}."""
    for key in ("image_url", "url"):
        if isinstance(value, dict) and value.keys() == {key}:
            value = value[key]
    if isinstance(value, bytes):
        return UploadFile(io.BytesIO(value))
    if not isinstance(value, str | UploadFile):
        message = f"`{param}` must be one picture or file: an upload, a data URI or an `image_url`."
        raise ApiError(message, param=param)
    return value


async def media_bytes(service: Service, source: UploadFile | str, param: str) -> bytes:
    """Returns a file's content, and never reads a path. Errors name the field `param`."""
    if not isinstance(source, str):
        return await source.read()
    scheme = source[:8].partition(":")[0].lower()
    if scheme == "data":
        header, _, payload = source.partition(",")
        if header.lower().endswith(";base64"):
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
    """Decodes base64, which may have line breaks, no padding or the URL-safe alphabet."""

    def decode() -> bytes:
        plain = "".join(text.split()).rstrip("=")
        return base64.b64decode(plain + "=" * (-len(plain) % 4), b"-_", validate=True)

    try:
        if len(text) < _INLINE_DECODE_LENGTH:
            return decode()
        return await asyncio.to_thread(decode)
    except ValueError:
        raise ApiError(f"`{param}` is not base64. Encode the file whole.", param=param) from None


async def picture(service: Service, source: UploadFile | str, param: str) -> Image.Image:
    """Returns a picture, upright, in sRGB and with its transparency.

    Its size is checked from its header, before it is decoded. It is scaled down to --max-pixels,
    since a result may have its size.
    """
    data = await media_bytes(service, source, param)
    try:
        width, height = await asyncio.to_thread(image_size, data)
        _check_input_size(service.settings, width, height, param)
        service.hold_pixels(width * height)
        image = await asyncio.to_thread(decode_image, data)
        if width * height > service.settings.max_pixels:
            return await asyncio.to_thread(shrink_image, image, service.settings.max_pixels)
        return image
    except ApiError:
        raise
    except TooManyPixelsError:
        message = f"`{param}` has too many pixels (--max-pixels). Send a smaller picture."
        raise ApiError(message, code="limit_exceeded", param=param) from None
    except Exception as error:  # Pillow raises many kinds for a damaged file.
        message = f"`{param}` is damaged, or not a picture. Send a PNG, JPEG or WebP."
        raise ApiError(message, param=param) from error


async def picture_field(service: Service, value: object, param: str) -> Image.Image:
    """Returns the picture in a body's field, in any of the forms that `source_of` takes."""
    return await picture(service, source_of(value, param), param)


async def reference(service: Service, source: UploadFile | str, param: str) -> bytes:
    """Returns a picture, video or sound for its stage to decode. A picture's size is checked."""
    data = await media_bytes(service, source, param)
    try:
        width, height = await asyncio.to_thread(image_size, data)
    except InputError:  # It is not a picture, or its stage will say what is wrong with it.
        return data
    _check_input_size(service.settings, width, height, param)
    return data


def _check_input_size(settings: ServerSettings, width: int, height: int, param: str) -> None:
    flag, most = "--max-input-pixels", settings.max_input_pixels or _DEFAULT_MAX_INPUT_PIXELS
    if settings.max_input_pixels is None and "max_pixels" in settings.model_fields_set:
        flag, most = "--max-pixels", settings.max_pixels
    if width * height > most:
        raise ApiError(
            f"`{param}` is {width}x{height}, over this server's {flag} of {most}. Send a smaller "
            "picture.",
            code="limit_exceeded",
            param=param,
        )


async def _fetch(settings: ServerSettings, address: str, param: str) -> bytes:
    url = _check_host(settings, httpx2.URL(address), param)
    # Compression is declined, since a small answer could then fill the memory.
    headers = {"Accept-Encoding": "identity"}
    client = await asyncio.to_thread(httpx2.AsyncClient, headers=headers, timeout=FETCH_SECONDS)
    async with client:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if not response.has_redirect_location:
                    return await _read_content(response, settings.max_body_size, param)
                url = _check_host(settings, url.join(response.headers["location"]), param)
    raise ApiError(f"`{param}` redirects over {MAX_REDIRECTS} times. Upload it.", param=param)


def _check_host(settings: ServerSettings, url: httpx2.URL, param: str) -> httpx2.URL:
    """Returns the URL if its host is allowed. A host with no port means its scheme's default."""
    host = url.netloc.decode().lower()
    default_port = _DEFAULT_PORTS.get(url.scheme)
    names = {host, f"{host}:{default_port}"} if url.port is None else {host}
    if default_port is None or not names & set(settings.allow_media_host):
        raise ApiError(
            f"`{param}` leads to {host!r:.300}, from which this server fetches nothing. Send an "
            "upload or a data URI, or start the server with that --allow-media-host.",
            code="host_not_allowed",
            param=param,
        )
    return url


async def _read_content(response: httpx2.Response, limit: int, param: str) -> bytes:
    if response.status_code != 200:
        message = f"The URL of `{param}` answered {response.status_code}. Check it, or upload it."
        raise ApiError(message, param=param)
    content = bytearray()
    async for piece in response.aiter_raw():
        content += piece
        if len(content) > limit:
            message = f"`{param}` is over --max-body-size, {format_bytes(limit, True)}. Send less."
            raise ApiError(message, 413, "request_too_large", param)
    return bytes(content)
