"""Gathers the chunks of a request into a `Result`, and saves that."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL.Image import Image

from omni_core.api import (
    Actions,
    Audio,
    Chunk,
    Embedding,
    InputError,
    Notice,
    Picture,
    Provenance,
    Segment,
    Tensors,
    Text,
    TokenLogprob,
    ToolCall,
    Transcript,
    Video,
)
from omni_core.media.audio_writer import write_audio
from omni_core.media.images import contact_sheet, write_image
from omni_core.media.metadata import ProvenanceLevel
from omni_core.media.subtitles import format_json, format_srt, format_vtt
from omni_core.media.video import write_video
from omni_core.plugin.errors import unknown
from omni_core.runtime.destination import Destination
from omni_core.runtime.files import FileWriter

_STAGE_AND_SAMPLE = attrgetter("stage", "sample")


@dataclass(kw_only=True)
class Result:
    """A Result holds all the samples that one prompt produced."""

    seed: int
    """Sample i used seed + i."""
    text: str | None = None
    """The first of `texts`."""
    texts: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    """Why the first text ended: "stop", "tool_calls", or "length" if it was cut short."""
    reasoning: str | None = None
    """What the model thought before it wrote the first text."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that came with the first text."""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    """One for each token of the first sample, if the request asked for them."""
    embeddings: Any = None
    """A float32 array: [samples, dimensions]."""
    transcript: str | None = None
    """What was heard, in a pipeline that answers it."""
    segments: list[Segment] = field(default_factory=list)
    """When each part of a recording was said, with its words and scores."""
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
    _input_files: frozenset[Path] = field(default=frozenset(), repr=False, compare=False)
    _input_stem: str | None = field(default=None, repr=False, compare=False)
    """What it is called in a folder, if it answers one of a list of inputs."""
    _pictures: Sequence[Picture] = field(default=(), repr=False, compare=False)
    """The chunks that `images` came in."""

    @property
    def provenance(self) -> list[Provenance | None]:
        """Is how each video was made, or else each image, or else each sound."""
        if self.videos or self.images:
            return [video.provenance for video in self.videos] or self._provenance_of_images()
        return [audio.provenance for audio in self.audios]

    @property
    def video(self) -> Video | None:
        """Is the first of `videos`."""
        return self.videos[0] if self.videos else None

    @property
    def audio(self) -> Audio | None:
        """Is the first of `audios`."""
        return self.audios[0] if self.audios else None

    def to_srt(self) -> str:
        """Returns what was said in the recording as SubRip subtitles."""
        return format_srt(self._timed_segments())

    def to_vtt(self) -> str:
        """Returns what was said in the recording as WebVTT subtitles."""
        return format_vtt(self._timed_segments())

    def to_json(self) -> str:
        """Returns what was said in the recording as JSON, with its segments, words and scores."""
        return format_json(self.transcript or self.text or "", self._timed_segments())

    def save(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        provenance: ProvenanceLevel = "settings",
    ) -> list[Path]:
        """Writes to a file or a folder, and returns the paths.

        The file's extension chooses the format. For a folder, `format` does, as in "srt" or "mp3".

        In a folder, or when there are several, samples are named by their seeds, and never replace
        other content. The result for one of a list of files is named after that file. Several
        pictures also get a contact sheet. A file that you name is replaced, unless the request read
        it.

        A diffusion model's file says how it was made, apart from its prompts. A `provenance` of
        "prompts" adds those, and "none" leaves everything out.
        """
        if provenance not in get_args(ProvenanceLevel):
            raise unknown("provenance", str(provenance), get_args(ProvenanceLevel))
        destination = Destination(path, self._input_files, format)
        kind, writers = writers_of(self, destination, provenance)
        is_single = len(writers) == 1
        paths = []
        seeds = seeds_of_pictures(self) if kind == "image" else count(self.seed)
        for seed, write in zip(seeds, writers, strict=False):
            if self._input_stem and destination.is_folder:
                stem, number = self._input_stem, None if is_single else seed
                paths.append(destination.write_named_after_input(kind, write, stem, number))
            else:
                paths.append(destination.write_sample(kind, write, seed, is_single))
        if kind == "image" and len(writers) > 1:
            sheet = contact_sheet(pictures_of(self))
            paths.append(destination.write_contact_sheet(partial(write_image, sheet)))
        return paths

    def _provenance_of_images(self) -> list[Provenance | None]:
        # The caller may have sorted `images`, or put others in their place.
        by_image = {id(picture.image): picture.provenance for picture in self._pictures}
        return [by_image.get(id(image)) for image in self.images]

    def _timed_segments(self) -> list[Segment]:
        is_silent_recording = self.text is not None and not self.text.strip()
        if not self.segments and not is_silent_recording:
            raise InputError(
                "This result has no times. Transcribe a recording without `timestamps=False`, or "
                "save the text as .txt."
            )
        return self.segments


def writers_of(
    result: Result, destination: Destination, level: ProvenanceLevel | None = None
) -> tuple[str, list[FileWriter]]:
    """Returns the kind of file that a result is saved as, and a writer for each sample."""
    texts = result.texts or ([] if result.text is None else [result.text])
    has_media = result.videos or result.images or result.audios
    if texts and destination.asks_for("text"):
        return "text", [partial(_write_text, text) for text in texts]
    if result.embeddings is not None:
        return "embeddings", [partial(_write_array, result.embeddings)]
    if result.actions is not None:
        return "actions", [partial(_write_array, values) for values in result.actions]
    if texts and destination.asks_for("transcript"):
        formatters = {".srt": result.to_srt, ".vtt": result.to_vtt, ".json": result.to_json}
        content = formatters[destination.suffix.lower()]().encode()
        # The samples of a recording share their segments.
        return "transcript", [lambda path: path.write_bytes(content)] * len(texts)
    if texts and not has_media:
        return "text", [partial(_write_text, text) for text in texts]
    if result.tensors and not has_media:
        raise InputError("This result has only tensors. Read them from its `tensors`.")
    are_stills = not result.audios and all(len(video.frames) == 1 for video in result.videos)
    if result.videos and not (are_stills and destination.asks_for("image")):
        sounds = {audio.sample: audio for audio in result.audios}
        return "video", [
            partial(write_video, video, sounds.get(video.sample), level=level)
            for video in result.videos
        ]
    if pictures := pictures_of(result):
        return "image", [
            partial(write_image, picture, provenance=provenance, level=level)
            for picture, provenance in zip(pictures, result.provenance, strict=True)
        ]
    return "audio", [partial(write_audio, audio, level=level) for audio in result.audios]


def pictures_of(result: Result) -> list[Image]:
    """Returns the pictures to save for a result: its videos of one frame, or else its images."""
    return [video.frames[0] for video in result.videos] or result.images


def seeds_of_pictures(result: Result) -> list[int]:
    """Returns each picture's seed. A sample may have several pictures, such as views or layers."""
    return [
        provenance.seed if provenance else by_position
        for by_position, provenance in enumerate(result.provenance, result.seed)
    ]


def collect(
    chunks: Iterable[Chunk],
    seed: int,
    timings: Mapping[int, dict[str, float]],
    input_files: frozenset[Path] = frozenset(),
    input_stems: Mapping[int, str] | None = None,
) -> list[Result]:
    """Returns a result for each request of a call. `timings` has an entry for each position."""
    by_request: dict[int, list[Chunk]] = {position: [] for position in timings}
    for chunk in chunks:
        by_request[chunk.request].append(chunk)
    return [
        replace(
            result_of(request, seed),
            timings=timings[position],
            _input_files=input_files,
            _input_stem=(input_stems or {}).get(position),
        )
        for position, request in by_request.items()
    ]


def join_audio(pieces: Sequence[Audio]) -> Audio:
    """Returns consecutive pieces of sound as one."""
    if len(pieces) == 1:
        return pieces[0]
    if len({(piece.sample_rate, len(piece.waveform)) for piece in pieces}) > 1:
        raise InputError("Sounds of different rates or channels cannot be joined into one.")
    return replace(pieces[0], waveform=np.concatenate([piece.waveform for piece in pieces], axis=1))


def join_tool_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    """Returns the whole calls that one sample's pieces make."""
    calls = []
    for _, group in groupby(pieces, attrgetter("index")):
        parts = list(group)
        calls.append(replace(parts[0], arguments="".join(part.arguments for part in parts)))
    return calls


def result_of(chunks: Sequence[Chunk], seed: int) -> Result:
    """Puts the chunks of one request together."""
    text_pieces = _pieces_by_sample(chunks, Text)
    texts = ["".join(piece.text for piece in pieces) for pieces in text_pieces]
    transcript = [chunk.text for chunk in chunks if isinstance(chunk, Transcript)]
    actions = [
        np.concatenate([piece.values for piece in pieces])
        for pieces in _pieces_by_sample(chunks, Actions)
    ]
    first_text = text_pieces[0] if text_pieces else []
    vectors = [chunk.vector for chunk in chain(*_pieces_by_sample(chunks, Embedding))]
    pictures = list(chain(*_pieces_by_sample(chunks, Picture)))
    return Result(
        seed=seed,
        text=texts[0] if texts else None,
        texts=texts,
        finish_reason=first_text[-1].finish_reason if first_text else None,
        reasoning="".join(piece.reasoning for piece in first_text) or None,
        tool_calls=join_tool_calls(call for piece in first_text for call in piece.tool_calls),
        logprobs=[logprob for piece in first_text for logprob in piece.logprobs],
        embeddings=np.stack(vectors) if vectors else None,
        transcript="".join(transcript) if transcript else None,
        segments=[chunk for chunk in chunks if isinstance(chunk, Segment)],
        images=[picture.image for picture in pictures],
        videos=list(chain(*_pieces_by_sample(chunks, Video))),
        audios=[join_audio(pieces) for pieces in _pieces_by_sample(chunks, Audio)],
        tensors=list(chain(*_pieces_by_sample(chunks, Tensors))),
        actions=np.stack(actions) if actions else None,
        notices=[chunk for chunk in chunks if isinstance(chunk, Notice)],
        _pictures=pictures,
    )


def _pieces_by_sample(chunks: Sequence[Any], chunk_class: type) -> list[list[Any]]:
    """Returns each sample's chunks of one class. Several stages' samples follow one another."""
    pieces: dict[tuple[int, int], list[Any]] = {}
    for chunk in chunks:
        if isinstance(chunk, chunk_class):
            pieces.setdefault(_STAGE_AND_SAMPLE(chunk), []).append(chunk)
    return [pieces[key] for key in sorted(pieces)]


def _write_array(values: Any, path: Path) -> None:
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, values)
        else:
            file.write(json.dumps(values.tolist()).encode())


def _write_text(text: str, path: Path) -> None:
    path.write_text(f"{text}\n", encoding="utf-8")
