"""Where the speech in a recording is, in which language, and what is done when Whisper slips.

The human speech is Allison Smith's, from Debian's asterisk-core-sounds packages (CC BY-SA 3.0).
"""

import itertools
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_core.api import Audio, Notice, Request, Segment, Text
from omni_core.media.audio import read_audio
from omni_core.media.silero import Silero
from omni_core.stages.transcribe.alignment import (
    WordPlace,
    edge_of_skipped_speech,
    token_boundaries,
)
from omni_core.stages.transcribe.search import TokenCandidate
from omni_core.stages.transcribe.vocabulary import WordTokens
from omni_core.stages.transcribe.voice_detector import VoiceDetector, has_sound
from omni_core.stages.transcribe.windows import Span, Window, WindowCutter
from support.speech import chunks_of, encoded, listener, words

SOUNDS = Path("/usr/share/asterisk/sounds")


def human(name, voice="en_US_f_Allison"):
    return np.concatenate(list(read_audio(SOUNDS / voice / f"{name}.wav", 16000)))


def noise(seconds, level=0.003):
    return np.random.default_rng(0).normal(0, level, int(seconds * 16000)).astype(np.float32)


def segments_of(*parts, **options):
    return chunks_of(listener(), Segment, input=(np.concatenate(parts), 16000), options=options)


def said(segments):
    return words("".join(segment.text for segment in segments))


def is_the_message(segments):
    """Whether they hold all of vm-intro, one word of which whisper-tiny mishears."""
    pattern = "please leave your message (after|out to) the (tone|town) when done .* the pound key"
    return re.fullmatch(pattern, " ".join(said(segments)))


def cut_windows(blocks, detect, length, frames_at_once=None):
    cutter = WindowCutter(detect, length, frames_at_once or length)
    return [window for block in blocks for window in cutter.feed(block)] + cutter.finish()


def test_many_frames_at_once_get_the_probabilities_of_the_live_detector():
    frames = human("vm-intro")[: 100 * 512].reshape(100, 512)
    live, detector = Silero(), VoiceDetector()
    expected = [live.speech_probability(frame) for frame in frames]
    found = np.concatenate([detector.probabilities(part) for part in (frames[:37], frames[37:])])
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert min(expected) < 0.1 < 0.9 < max(expected)


@pytest.mark.parametrize(("gain", "offset"), [(0.005, 0), (0.01, 0.3)])
def test_a_quiet_speaker_is_found_after_a_loud_one(gain, offset):
    speech = human("vm-intro")
    sound = np.concatenate([speech, speech * gain]) + np.float32(offset)
    [window] = cut_windows([sound], VoiceDetector(), 937)
    assert window.is_speech.sum() * 512 > 0.8 * len(sound)


@pytest.mark.parametrize(("level", "codes"), [(0, []), (1e-3, []), (0.2, ["no_speech"])])
def test_silence_and_noise_never_reach_whisper(level, codes, monkeypatch):
    monkeypatch.setattr(listener()._engine, "submit", None)
    *notices, text = chunks_of(listener(), Notice | Segment | Text, input=(noise(40, level), 16000))
    assert text == Text(sample=0, text="", finish_reason="stop")
    assert [notice.code for notice in notices] == codes


def test_without_the_detector_whisper_itself_finds_no_words_in_hiss():
    assert segments_of(noise(3, 0.01), vad=False) == []


def test_words_keep_their_places_across_noisy_pauses():
    names = ["digits/day-1", "digits/mon-3", "vm-goodbye"]
    parts, starts = [], []
    for pause, name in zip((8, 45, 2), names, strict=True):
        clip = human(name)
        parts.append(noise(pause))
        starts.append((sum(map(len, parts)) + np.argmax(abs(clip) > 0.02)) / 16000)
        parts.append(clip + noise(len(clip) / 16000 + 1)[: len(clip)])
    segments = segments_of(*parts, noise(20))
    assert [said([segment]) for segment in segments] == [["monday"], ["april"], ["goodbye"]]
    assert [segment.start for segment in segments] == pytest.approx(starts, abs=0.15)
    assert all(0.3 < segment.end - segment.start < 1.2 for segment in segments)


def test_words_inside_a_phrase_are_timed():
    clips = [np.trim_zeros(human(f"digits/day-{day}")) for day in range(1, 6)]
    clips = [clip[slice(*np.flatnonzero(abs(clip) > 0.02)[[0, -1]])] for clip in clips]
    timed = [word for segment in segments_of(*clips) for word in segment.words]
    assert said(timed) == ["monday", "tuesday", "wednesday", "thursday", "friday"]
    starts = np.cumsum([0, *map(len, clips[:-1])]) / 16000
    assert np.median(abs([word.start for word in timed] - starts)) < 0.15
    assert all(0 < word.probability <= 1 for word in timed)


def test_a_recording_may_change_language_inside_a_window():
    english, spanish = human("vm-intro"), human("demo-nogo", "es_MX_f_Allison")
    segments = segments_of(english, noise(0.5), spanish)
    by_language = {
        language: list(group)
        for language, group in itertools.groupby(segments, lambda segment: segment.language)
    }
    assert list(by_language) == ["english", "spanish"]
    assert is_the_message(by_language["english"])
    assert {"conexión", "problema"} <= set(said(by_language["spanish"]))
    assert by_language["spanish"][0].start == pytest.approx(len(english) / 16000 + 0.5, abs=0.3)


def script_the_first_search(monkeypatch, change):
    """Lets `change` replace the token that the model chose, until the first search has ended."""
    engine = listener()._engine
    candidates_of, searches = engine._candidates, []

    def scripted(logits, owners):
        candidates = candidates_of(logits, owners)
        searches.append(owners[0].search)
        if searches[-1] is searches[0]:
            token = change(searches[0].beams[0].tokens, candidates[0][0].token)
            candidates[0] = [TokenCandidate(token, -0.1)]
        return candidates

    monkeypatch.setattr(engine, "_candidates", scripted)


def test_a_text_that_repeats_itself_is_decoded_again_at_a_higher_temperature(monkeypatch):
    script_the_first_search(monkeypatch, lambda tokens, token: tokens[0] if tokens else token)
    monkeypatch.setattr(listener()._engine.model, "text_positions", 60)
    segments = segments_of(human("vm-intro"))
    assert is_the_message(segments)
    assert {segment.temperature for segment in segments} == {0.2}
    assert segments[0].compression_ratio < 2.4


def test_speech_that_whisper_leaves_out_is_transcribed_again(monkeypatch):
    script_the_first_search(monkeypatch, lambda tokens, token: token if len(tokens) < 7 else 50257)
    assert is_the_message(segments_of(human("vm-intro")))


@pytest.mark.parametrize(
    ("spans", "tokens", "is_cut"),
    [
        ([(0, 20), (20, 40), (160, 180), (180, 200)], 1, True),
        ([(0, 20), (20, 70), (90, 180), (180, 200)], 1, True),  # They are stretched over the gap.
        ([(0, 20), (20, 70), (90, 180), (180, 200)], 8, False),  # They are long numbers.
    ],
)
def test_speech_counts_as_skipped_unless_its_words_need_the_time(spans, tokens, is_cut):
    window = Window(noise(6.4).reshape(200, 512), np.ones(200, bool), np.arange(200))
    places = [WordPlace(start, stop, Span(0, 200)) for start, stop in spans]
    spelled = [WordTokens("", 0, tokens)] * len(spans)
    assert (edge_of_skipped_speech(spelled, places, window) is not None) == is_cut


def test_a_live_pipe_gives_its_text_while_it_is_still_open():
    sound = np.concatenate([human("vm-goodbye"), noise(33)])
    header = bytearray(encoded(Audio(sample=0, waveform=sound[None], sample_rate=16000)))
    for size in (4, header.index(b"data") + 4):  # A recorder cannot know these lengths.
        header[size : size + 4] = b"\xff" * 4
    reader, writer = os.pipe()
    has_text, seconds_waited = threading.Event(), []

    def record():
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(header)
            while not has_text.wait(0.5) and len(seconds_waited) < 25:
                seconds_waited.append(pipe.write(bytes(32000)))
                pipe.flush()

    def emit(chunk):
        if isinstance(chunk, Text) and words(chunk.text) == ["goodbye"]:
            has_text.set()

    recorder = threading.Thread(target=record)
    recorder.start()
    with os.fdopen(reader, "rb") as pipe:
        listener().run(Request(seed=0, input=pipe), emit)
    recorder.join()
    assert has_text.is_set()
    assert len(seconds_waited) < 25


def test_a_speaker_who_really_repeats_something_loses_none_of_it():
    phrase = np.concatenate([human("vm-nomore"), noise(0.4)])
    assert said(segments_of(*[phrase] * 8)) == ["no", "more", "messages"] * 8


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 260), min_size=1, max_size=12), st.booleans(), st.integers(1, 9))
def test_each_frame_of_speech_is_in_exactly_one_window(runs, starts_silent, block_count):
    is_speech = np.concatenate([[i % 2 == starts_silent] * run for i, run in enumerate(runs)])
    frames = noise(len(is_speech) * 0.032 + 1, 0.1)[: len(is_speech) * 512].reshape(-1, 512)
    frames *= is_speech[:, None]
    blocks = np.array_split(frames.ravel(), block_count)
    windows = cut_windows(blocks, has_sound, 100, frames_at_once=block_count * 11)
    places = [place for window in windows for place in window.places[window.is_speech]]
    assert places == np.flatnonzero(is_speech).tolist()
    for window in windows:
        assert 0 < len(window) <= 100
        np.testing.assert_array_equal(window.frames, frames[window.places])
    assert sum(map(len, windows)) <= is_speech.sum() + 24 * len(runs)


@pytest.mark.parametrize("seed", range(5))
def test_the_boundaries_are_the_best_of_all_that_are_possible(seed):
    affinities = np.random.default_rng(seed).normal(size=(4, 7))

    def total(boundaries):
        spans = itertools.pairwise(boundaries)
        return sum(
            row[start:stop].sum() for row, (start, stop) in zip(affinities, spans, strict=True)
        )

    possible = ((0, *inner, 7) for inner in itertools.combinations_with_replacement(range(8), 3))
    assert tuple(token_boundaries(affinities)) == max(possible, key=total)
