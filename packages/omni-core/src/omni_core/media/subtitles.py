"""Writes a timed transcript as SRT, WebVTT or JSON, for the server, the command line and Python."""

import html
import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from omni_core.api import Segment, Word
from omni_core.media.cues import cues_of

_SCORES = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
_MEL_FRAMES_A_SECOND = 100

# SRT has no escapes. So an invisible word joiner goes inside whatever a player would take for a
# tag, an entity, an arrow or an ASS escape. Players hide all that is in braces, even with a joiner.
_INSIDE_SRT_MARKUP = re.compile(r"(?<=<)(?=[^<>]*>)|(?<=&)(?=#?\w+;)|(?<=--)(?=>)|(?<=\\)(?=[Nnh])")
_WORD_JOINER = "\u2060"
_FULL_WIDTH_BRACES = str.maketrans("{}", "\uff5b\uff5d")


def format_srt(segments: Sequence[Segment]) -> str:
    """Returns SubRip subtitles, which are empty if nothing was said."""
    blocks = []
    for number, cue in enumerate(cues_of(segments), 1):
        text = _INSIDE_SRT_MARKUP.sub(_WORD_JOINER, "\n".join(cue.lines))
        times = f"{clock(cue.start)} --> {clock(cue.end)}".replace(".", ",")
        blocks.append(f"{number}\n{times}\n{text.translate(_FULL_WIDTH_BRACES)}\n\n")
    return "".join(blocks)


def format_vtt(segments: Sequence[Segment]) -> str:
    """Returns WebVTT subtitles."""
    blocks = ["WEBVTT\n\n"]
    for cue in cues_of(segments):
        text = html.escape("\n".join(cue.lines), quote=False)
        blocks.append(f"{clock(cue.start)} --> {clock(cue.end)}\n{text}\n\n")
    return "".join(blocks)


def format_json(text: str, segments: Sequence[Segment]) -> str:
    """Returns a whole transcript as JSON, with each segment's words inside it."""
    records = [
        record | {"words": [word_record(word) for word in segment.words]}
        for record, segment in zip(segment_records(segments), segments, strict=True)
    ]
    transcript = {"text": text, "language": main_language(segments), "segments": records}
    return json.dumps(transcript, ensure_ascii=False) + "\n"


def segment_records(segments: Sequence[Segment]) -> list[dict[str, Any]]:
    """Returns segments as OpenAI's API has them, without the scores that are not known."""
    records = []
    for index, segment in enumerate(segments):
        record: dict[str, Any] = {
            "id": index,
            "seek": round(segment.start * _MEL_FRAMES_A_SECOND),
            "start": _rounded(segment.start),
            "end": _rounded(segment.end),
            "text": segment.text,
            "language": segment.language or "unknown",
            "tokens": [int(token) for token in segment.tokens],
        }
        for name in _SCORES:
            score = getattr(segment, name)
            if score is not None and math.isfinite(score):  # JSON has no infinity.
                record[name] = float(score)
        records.append(record)
    return records


def word_record(word: Word) -> dict[str, Any]:
    """Returns a word as OpenAI's API has it, and with its probability."""
    return {
        "word": word.text.strip(),
        "start": _rounded(word.start),
        "end": _rounded(word.end),
        "probability": _rounded(word.probability),
    }


def main_language(segments: Sequence[Segment]) -> str:
    """Returns the language that is spoken for longest, or "unknown"."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for segment in segments:
        if segment.language:
            seconds[segment.language] += segment.end - segment.start
    return max(seconds, key=lambda language: seconds[language], default="unknown")


def clock(milliseconds: int) -> str:
    """Returns a time as HH:MM:SS.mmm."""
    seconds, milliseconds = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{milliseconds:03}"


def _rounded(value: float) -> float:
    return round(float(value), 3)
