"""Cues that can be published, in files that FFmpeg reads back."""

import io
import json
import random
import re
import unicodedata
from dataclasses import replace
from itertools import pairwise

import av
import numpy as np
import pytest

from omni_core.api import Segment, Word
from omni_core.media.cues import cues_of
from omni_core.media.subtitles import format_json, format_srt, format_vtt
from support.ffmpeg import ffmpeg

VOCABULARY = [
    *"the of and a to printing press, Europe. Dr. Why? it mattered 42 U.S. \u2014 ... (so)".split(),  # noqa: SIM905
    *("天気が良いので、", "「公園」で", "อากาศดีมาก", "नमस्ते", "e\u0301te\u0301", "x" * 100),
]


def said(text, start=0.0, language="english"):
    """A segment at 16 characters a second. A `|` in the text is a pause of 0.8 s."""
    words = []
    for word in text.split():
        end = start + (0.8 if word == "|" else (len(word) + 1) / 16)
        if word != "|":
            words.append(Word(start=start, end=end, text=f" {word}", probability=0.9))
        start = end
    return segment_of(words, language)


def segment_of(words, language=None):
    text = "".join(word.text for word in words)
    start, end = words[0].start, words[-1].end
    return Segment(start=start, end=end, text=text, words=tuple(words), language=language)


def lines_of(*segments):
    return [" / ".join(cue.lines) for cue in cues_of(segments)]


def width(line):
    return len(line) + sum(unicodedata.east_asian_width(char) in ("W", "F") for char in line)


def letters(text):
    return "".join(filter(str.isalnum, text))


def random_segments(generator, is_orderly):
    """Unless it `is_orderly`, words may take no time, overlap or be missing, as a plugin's may."""
    segments = []
    now = generator.uniform(0, 10)
    for _ in range(generator.randint(1, 6)):
        words = []
        for _ in range(generator.randint(1, 30)):
            length = generator.choice([0.2, 0.3, 0.6] if is_orderly else [0, 0, 0.3, 9])
            text = f" {generator.choice(VOCABULARY)}"
            words.append(Word(start=now, end=now + length, text=text, probability=1))
            now += length + generator.choice([0] * 12 + [0.1, 0.6, 4, 0 if is_orderly else -1])
        has_words = is_orderly or generator.random() < 0.7
        segments.append(replace(segment_of(words), words=tuple(words) if has_words else ()))
    return segments


@pytest.mark.parametrize("is_orderly", [True, False])
def test_any_transcript_gives_cues_that_keep_the_rules(is_orderly):
    for seed in range(100):
        segments = random_segments(random.Random(seed), is_orderly)
        cues = cues_of(segments)
        texts = ["".join(cue.lines) for cue in cues]
        assert letters("".join(texts)) == letters("".join(each.text for each in segments)), seed
        assert all(map(letters, texts)), seed
        assert all(earlier.end <= later.start for earlier, later in pairwise(cues)), seed
        for cue in cues:
            assert 0 <= cue.start < cue.end <= cue.start + 7001, seed
            assert len(cue.lines) in (1, 2), seed
            assert all(0 < width(line) <= 42 for line in cue.lines), seed
            assert not any(unicodedata.category(line[0]) == "Mn" for line in cue.lines), seed


def test_a_cue_starts_with_its_first_word_and_spans_no_long_pause():
    for seed in range(100):
        segments = random_segments(random.Random(seed), is_orderly=True)
        word_of_letter = [
            word for segment in segments for word in segment.words for _ in letters(word.text)
        ]
        for cue in cues_of(segments):
            count = len(letters("".join(cue.lines)))
            words, word_of_letter = word_of_letter[:count], word_of_letter[count:]
            if len(words[0].text) < 42:  # A longer one is divided between cues.
                assert cue.start == round(words[0].start * 1000), seed
            assert cue.end > words[-1].start * 1000 - 80, seed
            assert all(later.start - earlier.end < 1.5 for earlier, later in pairwise(words)), seed


@pytest.mark.parametrize(
    "expected",
    [
        [
            "Good morning, everyone.",
            "Today we are going to talk / about the history of the printing press,",
            "and why it mattered so much to the people / of Europe in the fifteenth century.",
        ],
        [
            "Before Gutenberg,",
            "books were copied by hand, which took / months and cost a small fortune,",
            "so only churches and very wealthy / families could afford to own one.",
        ],
        ["Several old friends met / Dr. Smith yesterday afternoon."],
        ["Did you lock the door last night? / I am fairly sure that I did."],
    ],
)
def test_breaks_follow_the_grammar(expected):
    assert lines_of(said(" ".join(expected).replace(" / ", " "))) == expected


def test_a_line_does_not_end_in_an_article_of_the_spoken_language():
    text = "Gestern besuchten wir den berühmten Aachener Kaiserdom"
    assert lines_of(said(text, language=None))[0].startswith("Gestern besuchten wir den / ")
    assert lines_of(said(text, language="german"))[0].startswith("Gestern besuchten wir / ")


def test_a_pause_is_a_place_to_break():
    text = "nobody knew what would happen next | so everybody simply waited there"
    assert " / ".join(lines_of(said(text))) == text.replace("|", "/")


def test_a_cue_stays_until_it_can_be_read_unless_the_next_is_due():
    alone, last = cues_of([said("Yes.", 8), said("No.", 20)])
    assert last.end == 20_250  # With its word, so that it cannot outlast the recording.
    assert (alone.start, alone.end) == (8000, 9000)
    hurried = Word(start=0, end=1, text=" Sixty characters are rather a lot", probability=1)
    assert cues_of([segment_of([hurried]), said("No.", 20)])[0].end == round(33 / 17 * 1000)
    sentence = "This sentence is long enough to need both of its lines."
    first, second = cues_of([said(sentence), said(sentence, 3.6)])
    assert (first.end, second.start) == (3520, 3600)


def test_punctuation_makes_no_cue_and_does_not_stretch_one():
    late_stop = Word(start=20, end=21, text=".", probability=1)
    (cue,) = cues_of([segment_of([*said("Hello").words, late_stop]), said(". ...", 30)])
    assert cue == (0, 375, ("Hello.",))
    assert lines_of(said("\u266a")) == ["\u266a"]


def test_a_segment_with_no_words_shares_its_time_evenly():
    sentence = " This sentence is long enough to need both of its lines."
    cues = cues_of([Segment(start=10, end=22, text=sentence * 3)])
    assert [cue.start for cue in cues] == pytest.approx([10_000, 14_000, 18_000], abs=60)
    assert lines_of(Segment(start=0, end=600, text="Hello there")) == ["Hello there"]


@pytest.mark.parametrize(
    "expected",
    [
        "そのあとで友達と一緒に駅の / 近くのレストランへ行きました。",
        "今天天气非常好而且不太热\uff0c / 我们带着iPhone去公园散步吧。",
        "วันนี้อากาศดีมากเราจะไปเที่ยว / ทะเลกับครอบครัวและเพื่อน",
    ],
)
def test_a_script_without_spaces_breaks_between_its_words(expected):
    """Whisper times such text a token at a time, which may be part of a word."""
    words = [
        Word(start=index / 10, end=(index + 1) / 10, text=character, probability=1)
        for index, character in enumerate(expected.replace(" / ", ""))
    ]
    assert lines_of(segment_of(words)) == [expected]


def shown(subtitles, format):
    """Each cue as FFmpeg decodes it for a player: its times, and its text in ASS markup."""
    with av.open(io.BytesIO(subtitles.encode()), format=format) as file:
        return [
            (packet.pts, packet.pts + packet.duration, event.ass.decode().split(",", 8)[-1])
            for packet in file.demux()
            if packet.size
            for event in packet.decode()
        ]


@pytest.mark.parametrize(("write", "format"), [(format_srt, "srt"), (format_vtt, "webvtt")])
def test_ffmpeg_reads_the_same_cues(write, format):
    segments = [*random_segments(random.Random(1), is_orderly=True), said("42", 36_000.0004)]
    expected = [(cue.start, cue.end, r"\N".join(cue.lines)) for cue in cues_of(segments)]
    assert shown(write(segments), format) == expected


@pytest.mark.parametrize(
    "text",
    [
        "<b>bold</b> & <x> &amp; 1 < 2",
        "00:00:01,000 --> 00:00:02,000 a",
        r"{\an8}up {y:i} C:\new",
        "one\n\n2\r\ntwo\0three",
    ],
)
def test_text_stays_text(text):
    segments = [Segment(start=1, end=2, text=text)]
    for write, format in ((format_srt, "srt"), (format_vtt, "webvtt")):
        ((_, _, markup),) = shown(write(segments), format)
        # What an ASS renderer acts on: an unescaped block in braces, and three escapes.
        visible = re.sub(r"(?<!\\)\{.*?\}|\\[Nnh]", "", markup.replace(r"\{{}", r"\{"))
        visible = visible.replace(r"\{", "{").replace("\u2060", "")
        assert unicodedata.normalize("NFKC", visible) == " ".join(text.replace("\0", " ").split())


def test_no_speech_gives_files_that_are_valid_and_empty(tmp_path):
    for format, content in (("srt", format_srt([])), ("webvtt", format_vtt([]))):
        (tmp_path / "empty").write_text(content)
        assert ffmpeg(f"-f {format} -i empty -f webvtt -", tmp_path) == b"WEBVTT\n"
    assert json.loads(format_json("", [])) == {"text": "", "language": "unknown", "segments": []}


def test_json_has_the_words_the_known_scores_and_the_main_language():
    first = replace(said("Grüezi.", 1, "german"), tokens=(7,), avg_logprob=np.float32(-0.5))
    second = replace(said("Good morning to you.", 2), avg_logprob=-np.inf)
    transcript = json.loads(format_json("all", [first, second]))
    assert (transcript["text"], transcript["language"]) == ("all", "english")
    assert transcript["segments"][0] == {
        "id": 0,
        "seek": 100,
        "start": 1,
        "end": 1.5,
        "text": " Grüezi.",
        "language": "german",
        "tokens": [7],
        "avg_logprob": -0.5,
        "words": [{"word": "Grüezi.", "start": 1, "end": 1.5, "probability": 0.9}],
    }
    assert "avg_logprob" not in transcript["segments"][1]
