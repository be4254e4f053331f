"""Collects a request's pictures within their limits, and decodes none until it is asked to."""

from typing import Any

from PIL import Image

from omni_core.api import InputError, Request
from omni_core.media.files import is_pipe
from omni_core.media.images import image_size, read_image
from omni_core.options.checks import text
from omni_core.options.diffusion import MAX_SIDE

MAX_PICTURES = 64
MAX_PIXELS = 2**28
_BAD_PART = (
    'This model reads text and pictures. Each part of a message must be {"type": "text", "text": '
    'TEXT} or {"type": "image_url", "image_url": {"url": PICTURE}}.'
)


class RequestPictures:
    """RequestPictures holds one request's pictures, in the order of its prompt."""

    def __init__(self) -> None:
        self._sources: list[object] = []
        self.sizes: list[tuple[int, int]] = []
        """Each one's width and height, from its header."""

    def __len__(self) -> int:
        return len(self._sources)

    def part(self, part: Any) -> dict[str, str]:
        """Reads one part of a message, and returns it as a chat template takes it."""
        match part:
            case {"type": "text", "text": content}:
                return {"type": "text", "text": text("content", content)}
            case {"type": "image_url", "image_url": {"url": source}}:
                return self.add(refuse_string(source))
        raise InputError(_BAD_PART)

    def add(self, source: object) -> dict[str, str]:
        """Adds a picture, and returns the part that stands for it in a chat template."""
        if len(self) >= MAX_PICTURES:
            raise InputError(f"Give {MAX_PICTURES} pictures at most.")
        if is_pipe(source):
            raise InputError("A pipe can be read only once. Give the picture as a file or bytes.")
        size = image_size(source)
        if not 0 < min(size) <= max(size) <= MAX_SIDE:
            raise InputError(f"A picture is {size}. Give it 1 to {MAX_SIDE} pixels a side.")
        self._sources.append(source)
        self.sizes.append(size)
        if sum(width * height for width, height in self.sizes) > MAX_PIXELS:
            raise InputError(f"The pictures have over {MAX_PIXELS} pixels in all. Shrink them.")
        return {"type": "image"}

    def decode(self) -> list[Image.Image]:
        """Returns the pictures as a viewer shows them: upright, in sRGB, on white."""
        return [read_image(source) for source in self._sources]


def sources_of(request: Request) -> list[object]:
    """Returns each of the files or objects that are a request's input."""
    if request.input is None:
        return []
    return request.input if isinstance(request.input, list) else [request.input]


def with_prompt(parts: list[dict[str, str]], prompt: str | None) -> Any:
    """Returns the content of the user's last turn: the parts of its input, and then its text."""
    if not parts:
        return prompt
    return [*parts, {"type": "text", "text": prompt}] if prompt else parts


def refuse_string(source: object) -> object:
    """Returns the source unless it is a string, which may be a client's and is never opened."""
    if isinstance(source, str):
        raise InputError(
            "In `messages`, give a picture or a sound as a Path, bytes, a PIL image or (samples, "
            "rate). A string is not opened."
        )
    return source
