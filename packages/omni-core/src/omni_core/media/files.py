"""Opens a sound or video file for FFmpeg, so that it can read nothing but that file."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from omni_core.api import InputError
from omni_core.plugin.errors import summarize

MICROSECONDS = 1e6
"""The microseconds in a second. FFmpeg gives a container's times in microseconds."""

# Formats that hold their own data. Playlists and scripts would open other files, or URLs.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,"
    "ogg,w64,wav,wv"
)
_HEAD_BYTES = 8
_SEARCH_BYTES = 65536
_SEEK_LOCK = threading.Lock()


class UnreadableError(InputError):
    """FFmpeg does not recognise a file. Callers know what it should have been, and reword this."""


class FileView:
    """A FileView reads a file from a position of its own, since several requests may share it.

    FFmpeg is never given a name, which it could take for a URL.
    """

    def __init__(self, file: Any, title: str) -> None:
        self._file = file
        self._position = 0
        self.title = title
        """What error messages call it."""
        self.is_pipe = is_pipe(file)
        self.head = b""
        """Its first few bytes, once they have been read."""

    def seekable(self) -> bool:
        """Says whether FFmpeg may seek, which it may not in a pipe."""
        return not self.is_pipe

    def tell(self) -> int:
        """Returns this view's position."""
        return self._position

    def size(self) -> int:
        """Returns the file's length in bytes."""
        with _SEEK_LOCK:
            return int(self._file.seek(0, os.SEEK_END))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Moves this view's position, and returns it. The file itself is not moved."""
        if whence == os.SEEK_END:
            offset += self.size()
        elif whence == os.SEEK_CUR:
            offset += self._position
        self._position = max(offset, 0)
        return self._position

    def peek(self, position: int, size: int) -> bytes:
        """Reads without moving. A pipe gives nothing."""
        if self.is_pipe:
            return b""
        with _SEEK_LOCK:
            self._file.seek(position)
            return bytes(self._file.read(size))

    def find(self, data: bytes, start: int) -> int | None:
        """Returns where `data` next occurs from `start`, or None, without moving."""
        size = len(data)
        while True:
            window = self.peek(start, size)
            if len(window) < len(data):
                return None
            index = window.find(data)
            if index >= 0:
                return start + index
            start += len(window) - len(data) + 1
            size = len(data) + _SEARCH_BYTES

    def read(self, size: int) -> bytes:
        """Reads from this view's position, and moves it on."""
        data = bytes(self._file.read(size)) if self.is_pipe else self.peek(self._position, size)
        if self._position == len(self.head):
            self.head += data[: _HEAD_BYTES - len(self.head)]
        self._position += len(data)
        return data


def is_pipe(source: Any) -> bool:
    """Says whether a path or an open file can be read only once."""
    if isinstance(source, str | os.PathLike):
        with suppress(OSError):
            return Path(source).is_fifo()
    is_open = hasattr(source, "read") and not getattr(source, "closed", False)
    return is_open and not (hasattr(source, "seekable") and source.seekable())


def source_name(source: object) -> str:
    """Returns what error messages call a source."""
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "The input"


@contextmanager
def open_container(source: Any) -> Iterator[tuple[Any, FileView]]:
    """Opens a local path, bytes or a binary file, and yields PyAV's container and its file."""
    import av

    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    with ExitStack() as stack:
        file: Any = FileView(_binary_file(source, stack), source_name(source))
        try:
            container = av.open(file, "r", container_options=options, metadata_errors="ignore")
        except (av.FFmpegError, OSError, ValueError) as error:
            raise UnreadableError(f"{file.title} is empty, damaged or not a video.") from error
        with container:
            yield container, file


def moving_streams(container: Any) -> list[Any]:
    """Returns the video streams, without an album's cover, which is a video stream too."""
    return [
        stream
        for stream in container.streams.video
        if not stream.disposition & stream.disposition.attached_pic
    ]


def _binary_file(source: Any, stack: ExitStack) -> Any:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        try:
            return stack.enter_context(Path(source).expanduser().open("rb"))
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Could not open the file ({summarize(error)}). Give a local file's path."
            ) from error
    if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
        raise InputError(
            "Give a path, bytes or a binary file, or for sound an Audio or (samples, rate), not a "
            f"{type(source).__name__}."
        )
    if getattr(source, "closed", False):
        raise InputError("The file is closed. Keep it open until the request ends.")
    return source
