"""Decodes a file's sound track by its timestamps, with silence wherever it has no packets."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from omni_core.api import InputError
from omni_core.media.damage import MAX_LOST_SECONDS, Damage
from omni_core.media.demuxer import Demuxer
from omni_core.media.files import MICROSECONDS, FileView
from omni_core.media.samples import Block, check_limits, to_float

REMEDY = "Give a whole WAV, MP3, FLAC, Ogg, M4A or WebM file, or a video with sound."

_UNTIMED_FORMATS = ("aac", "ac3", "eac3", "mp3")  # With no timestamps, FFmpeg counts their frames.
_LENGTH_GUESSED = ("aac", "ac3", "amr", "eac3", "mpeg", "mpegts")
_END_STATED = ("asf", "matroska", "ogg")  # Their header states the last timestamp, not the length.
_UNKNOWN_SIZE = 0x7FFF0000  # Programs that write to a pipe put this or more in the header.
_SLACK_BYTES = 64
_ID3_HEADER_BYTES = 10
_LARGEST_FRAME = 8192
_ADTS_PREFIX = 16  # A frame's header, and enough of its data to recognise it.
_XING_FRAME_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x07\x0f](.{4})", re.DOTALL)
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_SHORTEST_GAP = 0.1  # Less is jitter in a recorder's clock. FFmpeg's aresample takes the same.
_SHORTEST_DELAY = 0.02  # The same, for a gap before the first frame.


class AudioTrack:
    """An AudioTrack is a file's main sound track. Creating it checks the header."""

    def __init__(self, container: Any, file: FileView, damage: Damage) -> None:
        if not container.streams.audio:
            raise InputError(f"{file.title} has no sound track. {REMEDY}")
        stream = container.streams.best("audio") or container.streams.audio[0]
        if stream.codec_context is None or not stream.rate:
            raise InputError(f"{file.title} is damaged, or its codec is unknown. {REMEDY}")
        self._stream = stream
        self._file = file
        self._damage = damage
        self._demuxer = Demuxer(container, file, stream)
        self._position = 0.0  # The seconds yielded so far.
        self._shift = 0.0  # What to add to a timestamp to make it comparable with the position.
        self._good_bytes = 0  # With the seconds, this gives the bit rate of undamaged packets.
        self._good_seconds = 0.0
        self._good_until: int | None = None  # Where in the file the last good packet ended.
        self.stated_seconds = self._stated_seconds(container)
        """The length that the header states, or 0."""
        check_limits(stream.rate, stream.channels, self.stated_seconds)
        self._is_cut_short = self._check_truncation(container)

    def blocks(self) -> Iterator[Block]:
        """Decodes the track, and notes its losses. It can be called only once."""
        import av

        decoder = self._decoder()
        undecoded_until = 0.0
        for packet in self._demuxer.packets():
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                self._demuxer.note_damage()
                if packet.pts is not None:
                    end = packet.pts + (packet.duration or 0)
                    undecoded_until = self._demuxer.seconds(end) + self._shift
                continue
            if frames and packet.size:
                undecoded_until = 0.0
                self._account_for_junk(packet, frames)
            for frame in frames:
                yield from self._silence_before(frame)
                self._position += frame.samples / frame.sample_rate
                check_limits(frame.sample_rate, frame.layout.nb_channels, self._position)
                samples = frame.to_ndarray()
                if not frame.format.is_planar:
                    samples = samples.reshape(-1, frame.layout.nb_channels).T
                yield Block(to_float(samples), frame.sample_rate)
        if not self._is_cut_short:
            self._check_end(undecoded_until)

    def _decoder(self) -> Any:
        """Returns the track's decoder.

        FFmpeg reads the header of a big-endian (RIFX) WAV file, but not its byte order.
        """
        import av

        stream = self._stream
        name = stream.codec_context.name
        if not (self._file.head.startswith(b"RIFX") and name.endswith("le")):
            return stream.codec_context
        decoder: Any = av.CodecContext.create(name.removesuffix("le") + "be", "r")
        decoder.sample_rate, decoder.layout = stream.rate, stream.layout
        return decoder

    def _silence_before(self, frame: Any) -> Iterator[Block]:
        """Fills a gap a second at a time. No sample is ever dropped to close an overlap."""
        if frame.pts is None:
            return
        gap = self._demuxer.seconds(frame.pts) + self._shift - self._position
        is_first = not self._position
        if gap < -MAX_LOST_SECONDS:  # The clock began again, as it does where files were joined.
            self._shift -= gap
        # FLAC cannot pause, so a gap in it is always a loss.
        is_loss = self._demuxer.follows_damage or self._demuxer.format == "flac"
        if gap < (_SHORTEST_DELAY if is_first and not is_loss else _SHORTEST_GAP):
            return
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        check_limits(rate, channels, self._position + gap)
        if is_loss:
            self._damage.add(self._file.title, self._position, self._position + gap)
        self._position += gap
        length = round(gap * rate)
        for start in range(0, length, rate):
            yield Block(np.zeros((channels, min(rate, length - start)), np.float32), rate)

    def _account_for_junk(self, packet: Any, frames: list[Any]) -> None:
        """In a format with no timestamps, moves the clock on by what unreadable bytes once held."""
        if self._demuxer.format not in _UNTIMED_FORMATS or packet.pos is None:
            return
        start = self._good_until
        position = packet.pos
        if self._demuxer.format == "aac":  # Its positions leave out the bytes that were skipped.
            position = self._file.find(bytes(packet)[:_ADTS_PREFIX], start or position) or position
        end = position + packet.size
        self._good_until = end
        if start is None or end - start <= _LARGEST_FRAME:
            self._good_bytes += packet.size
            self._good_seconds += sum(frame.samples / frame.sample_rate for frame in frames)
        elif not self._file.peek(start, max(map(len, _TAGS))).startswith(_TAGS):
            lost = (end - start) * self._good_seconds / self._good_bytes
            self._shift = self._position + lost - self._demuxer.seconds(packet.pts or 0)
            self._demuxer.note_damage()

    def _check_end(self, undecoded_until: float) -> None:
        """Notes a loss if decoding ended well before the file should have.

        `undecoded_until` is where the last packet ends if it could not be decoded, and otherwise 0.
        """
        demuxer = self._demuxer
        position = self._position
        missing = 0.0 if demuxer.format in _UNTIMED_FORMATS else undecoded_until - position
        if demuxer.format in ("flac", "mp3", "ogg"):
            missing = max(missing, self.stated_seconds - position)
        elif demuxer.format in ("matroska", "mov") or demuxer.has_skipped or demuxer.has_failed:
            # A video may outlast its sound, so this counts every track.
            missing = max(missing, self.stated_seconds - demuxer.reached)
        if missing > MAX_LOST_SECONDS:
            self._damage.add(self._file.title, position, position + missing)
        elif (not self.stated_seconds or demuxer.format == "ogg") and demuxer.stopped_early():
            self._damage.add(self._file.title, position)

    def _stated_seconds(self, container: Any) -> float:
        stream = self._stream
        file_format = self._demuxer.format
        if self._file.is_pipe or file_format in _LENGTH_GUESSED:
            return 0
        stream_seconds = (stream.duration or 0) * stream.time_base
        seconds = float(stream_seconds or (container.duration or 0) / MICROSECONDS)
        # FFmpeg guesses an MP3's length, even with a header, if much follows the last frame.
        if file_format == "mp3":
            return min(seconds, _xing_seconds(self._file, stream.rate)) if stream.start_time else 0
        return max(seconds - self._demuxer.origin, 0) if file_format in _END_STATED else seconds

    def _check_truncation(self, container: Any) -> bool:
        """Says whether a WAV, AVI or AIFF file was cut short, and notes the loss.

        FFmpeg would take such a file for a shorter one.
        """
        file = self._file
        magic = file.head[:4]
        if file.is_pipe or magic not in (b"RIFF", b"RIFX", b"FORM"):
            return False
        header_size = int.from_bytes(file.head[4:], "little" if magic == b"RIFF" else "big")
        if not file.size() + _SLACK_BYTES < header_size < _UNKNOWN_SIZE:
            return False
        if self._demuxer.format == "avi":
            bytes_per_second = container.bit_rate / 8
        else:
            bytes_per_second = (self._stream.bit_rate or 0) / 8
        if bytes_per_second:
            start, end = file.size() / bytes_per_second, header_size / bytes_per_second
            # Half a second can be most of a short recording.
            self._damage.add(file.title, start, end, min(MAX_LOST_SECONDS, end / 10))
        else:
            self._damage.add(file.title, self.stated_seconds)
        return True


def _xing_seconds(file: FileView, rate: int) -> float:
    """Returns the length that an MP3's encoder noted in its first frame, or 0."""
    start = 0
    header = file.peek(0, _ID3_HEADER_BYTES)
    if header.startswith(b"ID3"):  # The tag's size has seven bits in each byte.
        size_bytes = reversed(header[6:])
        start = len(header) + sum(byte << 7 * place for place, byte in enumerate(size_bytes))
    frame_count = _XING_FRAME_COUNT.search(file.peek(start, _LARGEST_FRAME))
    samples_per_frame = 1152 if rate >= 32000 else 576  # MPEG-1, or else MPEG-2.
    return int.from_bytes(frame_count[1], "big") * samples_per_frame / rate if frame_count else 0
