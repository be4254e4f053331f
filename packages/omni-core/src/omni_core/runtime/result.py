"""What one prompt produced."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from PIL.Image import Image

from omni_core.api import Audio, Chunk, Picture, Video
from omni_core.runtime import media
from omni_core.runtime.files import Destination, write_atomically


@dataclass(kw_only=True)
class Result:
    seed: int
    """Sample i used seed + i."""
    text: str | None = None
    images: list[Image] = field(default_factory=list)
    videos: list[Video] = field(default_factory=list)
    audios: list[Audio] = field(default_factory=list)
    actions: Any = None
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds."""

    @property
    def video(self) -> Video | None:
        """The first of `videos`."""
        return self.videos[0] if self.videos else None

    @property
    def audio(self) -> Audio | None:
        """The first of `audios`."""
        return self.audios[0] if self.audios else None

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes to a file or a folder, and returns the paths. Each appears whole or not at all.

        Several samples are named by their seeds, and several pictures also get a contact sheet.
        """
        destination = Destination(path)
        writers: list[Callable[[Path], None]]
        if self.videos:
            sounds = {audio.sample: audio for audio in self.audios}
            kind = "video"
            writers = [partial(media.write_video, v, sounds.get(v.sample)) for v in self.videos]
        elif self.images:
            kind, writers = "image", [partial(media.write_image, image) for image in self.images]
        else:
            kind, writers = "audio", [partial(media.write_audio, audio) for audio in self.audios]
        destination.check(kind)
        files = {
            destination.sample(kind, self.seed + i, alone=len(writers) == 1): writer
            for i, writer in enumerate(writers)
        }
        if kind == "image" and len(self.images) > 1:
            sheet = media.contact_sheet(self.images)
            files[destination.contact_sheet()] = partial(media.write_image, sheet)
        for file, writer in files.items():
            write_atomically(file, writer)
        return list(files)

    def _add(self, chunk: Chunk) -> None:
        if isinstance(chunk, Picture):
            self.images.append(chunk.image)
        elif isinstance(chunk, Video):
            self.videos.append(chunk)
        elif isinstance(chunk, Audio):
            self.audios.append(chunk)
