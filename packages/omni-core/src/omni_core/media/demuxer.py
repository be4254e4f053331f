"""Reads one track's packets, and watches the whole file for signs of damage.

FFmpeg passes over damage without an error. That leaves a gap in the timestamps, but so does a
microphone that was muted. The difference is that damage also leaves bytes in no packet.
"""

from collections.abc import Iterator
from typing import Any

from omni_core.media.files import MICROSECONDS, FileView, moving_streams

# The most bytes that each format's own structure puts between two packets in the ordinary way.
_OVERHEAD = {
    "asf": 16384,
    "avi": 16384,
    "flv": 512,
    "matroska": 128,
    "mpeg": 4096,
    "mpegts": 4096,
    "ogg": 1024,
}
_LARGEST_HEADER = 16384
_LARGEST_PADDING = 65536
_PADDED_FORMATS = ("aac", "ac3", "eac3", "mp3", "mpegts")  # Their padding is an error to FFmpeg.
_SUSPECT_PACKETS = 3  # Parsers hold packets back, and Ogg times a page by the one before it.
_BROADCAST_FORMATS = ("flv", "mpeg", "mpegts")
_CLOCK_JUMP_SECONDS = 10  # The same as FFmpeg's -dts_delta_threshold.
_SHORTEST_GAP_SECONDS = 0.05
_LATE_START_SECONDS = (0.5, 30)  # The range of a wait that is part of the recording.


class Demuxer:
    """A Demuxer reads one stream once, and places its timestamps on the recording's timeline."""

    def __init__(self, container: Any, file: FileView, stream: Any) -> None:
        self._container = container
        self._file = file
        self._stream = stream
        self.format: str = container.format.name.partition(",")[0]
        self.origin = self._find_origin()
        """The timestamp, in seconds, that counts as the start of the recording."""
        self.reached = 0.0
        """The seconds from the origin to the end of the latest packet of any track."""
        self.has_failed = False
        """Whether an error kept it from reading to the end of the file."""
        self.has_skipped = False
        """Whether it has met bytes that are in no packet."""
        self._played_until = self.origin  # As `reached`, but a timestamp, and without subtitles.
        self._clock_shift = 0.0
        self._track_time = self.origin  # The timestamp of this track's latest packet.
        self._suspect_packets = 0  # How many more packets count as following damage.
        self._skip_is_pending = False  # Bytes were skipped before a packet on another clock.
        self._bytes_used = _LARGEST_HEADER + sum(map(_attachment_size, container.streams))
        self._last_position: int | None = None

    @property
    def follows_damage(self) -> bool:
        """Says whether a gap before the latest packet would be a loss, and not a pause."""
        return self._suspect_packets > 0

    def note_damage(self) -> None:
        """Makes any gap before the next few packets count as a loss."""
        self._suspect_packets = _SUSPECT_PACKETS

    def stopped_early(self) -> bool:
        """Says whether more should have followed the last packet, in a file that states no length.

        A download that did not finish often leaves zeros in the rest of its file.
        """
        tail = self._file.size() - _LARGEST_PADDING if not self._file.is_pipe else -1
        is_blank = tail >= self._bytes_used and not any(self._file.peek(tail, _LARGEST_PADDING))
        return is_blank or self.has_failed

    def seconds(self, timestamp: int) -> float:
        """Returns the place in the recording of a timestamp of the latest packet or frame."""
        return timestamp * float(self._stream.time_base) + self._clock_shift - self.origin

    def packets(self) -> Iterator[Any]:
        """Yields the track's packets, and lastly an empty one that drains its decoder."""
        position = None
        for packet in self._every_packet():
            if packet.size:
                self._inspect(packet)
            if packet.stream is self._stream:
                yield packet
                if packet.pos not in (None, position):
                    position = packet.pos
                    self._suspect_packets = max(self._suspect_packets - 1, 0)

    def _every_packet(self) -> Iterator[Any]:
        """Yields all tracks' packets, and goes on after errors while that gets any further."""
        import av

        failed_at = -1
        while True:
            try:
                yield from self._container.demux()
            except (av.FFmpegError, OSError) as error:
                may_be_padding = isinstance(error, av.InvalidDataError | av.error.BlockingIOError)
                self.has_failed = not (may_be_padding and self.format in _PADDED_FORMATS)
                self.note_damage()
                if self._file.tell() <= failed_at:
                    return
                failed_at = self._file.tell()
            else:
                return

    def _inspect(self, packet: Any) -> None:
        """Advances the clocks past a packet of any track, and notes any sign of damage."""
        skipped = self._bytes_skipped(packet) > _OVERHEAD.get(self.format, float("inf"))
        self.has_skipped |= skipped
        if packet.is_corrupt:
            self.note_damage()
        if packet.pts is None:
            return
        stream = packet.stream
        start = packet.pts * float(stream.time_base) + self._clock_shift
        length = (packet.duration or 0) * float(stream.time_base)
        step = start - self._played_until
        is_broadcast = self.format in _BROADCAST_FORMATS
        if is_broadcast and stream is not self._stream and abs(step) > _CLOCK_JUMP_SECONDS:
            self._skip_is_pending |= skipped and step > 0
            return  # It may be of another programme, which has a clock of its own.
        if stream.type in ("audio", "video"):
            # Damage takes from every track at once. Ogg's timestamps show that only later.
            has_gap = step > _SHORTEST_GAP_SECONDS or self.format == "ogg"
            if has_gap and (skipped or self._skip_is_pending):
                self.note_damage()
            self.has_failed = self._skip_is_pending = False
            if stream is self._stream:
                jumped_back = start < self._track_time - _CLOCK_JUMP_SECONDS
                jumped_ahead = step > _CLOCK_JUMP_SECONDS and not self.follows_damage
                if is_broadcast and (jumped_back or jumped_ahead):  # Two broadcasts were joined.
                    self._clock_shift -= step
                    start -= step
                self._track_time = start
            self._played_until = max(self._played_until, start + length)
        self.reached = max(self.reached, start + length - self.origin)

    def _bytes_skipped(self, packet: Any) -> int:
        """Returns how many bytes before this packet are in no packet."""
        size = packet.size + sum(side.data_size for side in packet.iter_sidedata())
        if packet.pos is None or packet.pos == self._last_position:  # It shares a block or a page.
            self._bytes_used += size
            return 0
        skipped: int = packet.pos - self._bytes_used
        self._bytes_used = max(self._bytes_used, packet.pos + size)
        self._last_position = packet.pos
        return skipped

    def _find_origin(self) -> float:
        """Returns where the earliest track starts, as FFmpeg does. A broadcast may be hours in.

        The exception is a Matroska or MP4 file with only sound. These count from zero, so a short
        wait before their sound is part of the recording.
        """
        if self.format == "mpegts" and self._stream.start_time is not None:
            earliest = _start_of(self._stream) - _CLOCK_JUMP_SECONDS  # Not another programme's.
            timed = [track for track in self._container.streams if track.start_time is not None]
            return min(start for start in map(_start_of, timed) if start > earliest)
        start = float(self._container.start_time or 0) / MICROSECONDS
        if self.format == "flac" and start < (self._container.duration or 0) / MICROSECONDS:
            return 0  # Its frames are numbered from zero, so any before this one were lost.
        if self.format not in ("matroska", "mov"):
            return start
        shortest, longest = _LATE_START_SECONDS
        is_late = shortest < start <= longest and not moving_streams(self._container)
        return 0 if is_late else max(start, 0)


def _start_of(stream: Any) -> float:
    return float(stream.start_time * stream.time_base)


def _attachment_size(stream: Any) -> int:
    return len(stream.data) if stream.type == "attachment" else 0
