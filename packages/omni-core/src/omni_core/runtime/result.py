"""What one prompt produced."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from omni_core.api import (
    Actions,
    Audio,
    Chunk,
    InputError,
    Notice,
    Picture,
    Tensors,
    Text,
    Transcript,
    Video,
)
from omni_core.media.audio_writer import write_audio
from omni_core.media.images import contact_sheet, write_image
from omni_core.media.video import write_video
from omni_core.runtime.files import Destination, write_atomically


@dataclass(kw_only=True)
class Result:
    seed: int
    """Sample i used seed + i."""
    text: str | None = None
    """The first of `texts`."""
    texts: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    """Of the first text: "stop", or "length" if it was cut short."""
    transcript: str | None = None
    """What was heard, in a pipeline that answers it."""
    images: list[Image] = field(default_factory=list)
    videos: list[Video] = field(default_factory=list)
    audios: list[Audio] = field(default_factory=list)
    tensors: list[Tensors] = field(default_factory=list)
    actions: Any = None
    """A float32 array: [samples, steps, the numbers in one action]."""
    notices: list[Notice] = field(default_factory=list)
    """What the stages reported about this result, such as that its speech was cut short."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds: "total", and where they apply, "first_text" and "first_audio"."""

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
        stills = [video.frames[0] for video in self.videos if len(video.frames) == 1]
        if stills and destination.is_picture and not self.audios:
            return replace(self, images=stills, videos=[]).save(path)
        writers: list[Callable[[Path], None]]
        texts = self.texts or ([] if self.text is None else [self.text])
        has_media = self.videos or self.images or self.audios
        if self.actions is not None and not (texts and destination.suffix.lower() == ".txt"):
            kind, writers = "actions", [partial(_write_actions, own) for own in self.actions]
        elif texts and (destination.suffix.lower() == ".txt" or not has_media):
            kind, writers = "text", [partial(_write_text, text) for text in texts]
        elif self.tensors and not has_media:
            raise InputError("This result has only tensors. Read them from its `tensors`.")
        elif self.videos:
            sounds = {audio.sample: audio for audio in self.audios}
            kind = "video"
            writers = [partial(write_video, v, sounds.get(v.sample)) for v in self.videos]
        elif self.images:
            kind, writers = "image", [partial(write_image, image) for image in self.images]
        else:
            kind, writers = "audio", [partial(write_audio, audio) for audio in self.audios]
        destination.check(kind)
        files = {
            destination.sample(kind, self.seed + i, alone=len(writers) == 1): writer
            for i, writer in enumerate(writers)
        }
        if kind == "image" and len(self.images) > 1:
            sheet = contact_sheet(self.images)
            files[destination.contact_sheet()] = partial(write_image, sheet)
        for file, writer in files.items():
            write_atomically(file, writer)
        return list(files)


def collect(
    chunks: Iterable[Chunk], seed: int, timings: Mapping[int, dict[str, float]]
) -> list[Result]:
    """One result for each of the timings' positions."""
    by_request: dict[int, list[Chunk]] = {position: [] for position in timings}
    for chunk in chunks:
        by_request[chunk.request].append(chunk)
    return [_result(own, seed, timings[position]) for position, own in by_request.items()]


def joined(pieces: Sequence[Audio]) -> Audio:
    if len(pieces) == 1:
        return pieces[0]
    if len({(piece.sample_rate, len(piece.waveform)) for piece in pieces}) > 1:
        raise InputError("Sounds of different rates or channels cannot be joined into one.")
    return replace(pieces[0], waveform=np.concatenate([piece.waveform for piece in pieces], axis=1))


def _result(chunks: Sequence[Chunk], seed: int, timings: dict[str, float]) -> Result:
    def samples(kind: type) -> list[list[Any]]:
        """Each one's pieces. Where several stages make this kind, they follow one another."""
        found: dict[tuple[int, int], list[Any]] = {}
        for chunk in chunks:
            if isinstance(chunk, kind):
                found.setdefault((chunk.stage, vars(chunk)["sample"]), []).append(chunk)
        return [found[key] for key in sorted(found)]

    written = samples(Text)
    texts = ["".join(piece.text for piece in pieces) for pieces in written]
    heard = [chunk.text for chunk in chunks if isinstance(chunk, Transcript)]
    plans = [np.concatenate([piece.values for piece in pieces]) for pieces in samples(Actions)]
    return Result(
        seed=seed,
        text=texts[0] if texts else None,
        texts=texts,
        finish_reason=written[0][-1].finish_reason if written else None,
        transcript="".join(heard) if heard else None,
        images=[piece.image for pieces in samples(Picture) for piece in pieces],
        videos=[piece for pieces in samples(Video) for piece in pieces],
        audios=list(map(joined, samples(Audio))),
        tensors=[piece for pieces in samples(Tensors) for piece in pieces],
        actions=np.stack(plans) if plans else None,
        notices=[chunk for chunk in chunks if isinstance(chunk, Notice)],
        timings=timings,
    )


def _write_actions(values: Any, path: Path) -> None:
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, values)
        else:
            file.write(json.dumps(values.tolist()).encode())


def _write_text(text: str, path: Path) -> None:
    path.write_text(f"{text}\n", encoding="utf-8")
