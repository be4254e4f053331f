"""The speech suites run on whisper-tiny, and their recordings and scores can be trusted."""

import json
import wave
from dataclasses import replace

import numpy as np
import pytest

from omni_core.bench.speech import first_sound, suites
from omni_core.bench.speech.cache import cached_folder
from omni_core.bench.speech.narrator import SAMPLE_RATE, Narrator, TimedWord
from omni_core.bench.speech.recordings import recording
from omni_core.bench.speech.scoring import time_errors, word_errors
from omni_core.bench.suite import SuiteRun, wrong_output
from omni_core.plugin import Host, OmniError

RUN = SuiteRun(name="speech", platform="cpu", threads=1, rounds=1)
MIB = 2**20


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


def run_tiny(comparison, **changes):
    """Returns the rows and the table of a comparison that has been cut down to one result."""
    suite = replace(comparison, **changes).suite("openai/whisper-tiny")
    (result,) = json.loads(json.dumps(list(suite.run(RUN))))
    assert suite.fault("speech", result) is None
    return result["contenders"], suite.table(result)


def samples_of(speech):
    with wave.open(str(speech.path)) as reader:
        return np.frombuffer(reader.readframes(reader.getnframes()), "<i2") / 32767


def between(samples, start, end):
    return samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]


@pytest.mark.bench
def test_all_contenders_hear_the_short_recording_and_time_its_words():
    rows, table = run_tiny(suites.SHORT, precisions=["float32"], beam_sizes=[5])
    assert all(row["words"] == 61 and row["word_error_rate"] < 0.1 for row in rows.values())
    assert rows["faster-whisper"]["timed_words"] == 0
    for name in ("omni", "faster-whisper, word times"):
        assert rows[name]["start_error_s"]["median"] < 0.15
        assert rows[name]["end_error_s"]["median"] < 0.15
    assert "omni is" in table


@pytest.mark.bench
def test_memory_counts_the_model_but_not_the_imports():
    rows, table = run_tiny(suites.LONG, seconds=42, precisions=["int8"])
    for row in rows.values():
        assert row["word_error_rate"] < 0.1
        # The weights take 36 MiB in int8, and importing torch and transformers takes about 700.
        assert 36 * MIB < row["memory_bytes"] < 600 * MIB
    assert "MiB" in table


@pytest.mark.bench
def test_the_noise_causes_errors():
    snr_db = suites.ACCURACY.snrs_db[-1]
    rows, table = run_tiny(suites.ACCURACY, seconds=22, precisions=["int8"], snrs_db=[snr_db])
    assert all(0 < row["word_error_rate"] < 0.5 for row in rows.values())
    assert f"SNR of {snr_db} dB" in table


@pytest.mark.bench
def test_voice_chat_hears_each_question_once():
    result = first_sound.measure(
        RUN, ["Why do cats sleep so much?", "What is the capital of Australia?"]
    )
    assert wrong_output("voice", result) is None
    for row in result["contenders"].values():
        assert "cats" in row["heard"][0]
        assert "capital" in row["heard"][1]
    assert "omni int8" in first_sound.table(result)


@pytest.mark.bench
def test_the_known_positions_are_where_the_sound_is():
    speech = recording(22)
    samples = samples_of(speech)
    assert len(samples) == 22 * SAMPLE_RATE
    assert all(between(samples, word.start, word.end).std() > 0.003 for word in speech.words)
    for word, following in zip(speech.words, speech.words[1:], strict=False):
        assert word.start < word.end <= following.start
        if word.text.endswith("."):
            assert between(samples, word.end + 0.05, following.start - 0.05).std() < 0.003


@pytest.mark.bench
def test_the_noise_has_its_stated_level():
    clean = recording(22)
    samples = samples_of(clean)
    noise = samples_of(recording(22, snr_db=5)) - samples
    spoken = np.concatenate([between(samples, word.start, word.end) for word in clean.words])
    assert 10 * np.log10(spoken.var() / noise.var()) == pytest.approx(5, abs=0.05)


@pytest.mark.bench
def test_a_narrator_repeats_itself_and_separates_words_that_espeak_joins():
    sentence = "She waited for a while in the rain."
    (first, words), (second, _) = (Narrator("en_US-john-medium").speak(sentence) for _ in range(2))
    assert np.array_equal(first, second)
    assert [word.text for word in words] == sentence.split()


@pytest.mark.bench
def test_only_real_differences_count_as_errors():
    errors = word_errors("The grey harbour has twenty boats.", " the gray harbor had 20, boats too")
    assert (errors["substitutions"], errors["insertions"], errors["deletions"]) == (1, 1, 0)
    assert (errors["word_errors"], errors["words"]) == (2, 6)
    assert word_errors("Nothing was heard.", "")["word_error_rate"] == 1


@pytest.mark.bench
def test_times_are_compared_between_the_same_words():
    known = [TimedWord("One,", 1, 2), TimedWord("two", 3, 4), TimedWord("three.", 5, 6)]
    heard = [TimedWord(" -", 0, 0.5), TimedWord(" one", 0.9, 2), TimedWord(" three!", 4.7, 6)]
    errors = time_errors(known, heard)
    assert errors["timed_words"] == 2
    assert errors["start_error_s"] == pytest.approx({"median": 0.2, "p90": 0.28, "bias": -0.2})
    assert errors["end_error_s"]["p90"] == 0


@pytest.mark.parametrize(("rate", "is_void"), [(0.06, False), (0.3, True)])
def test_a_wrong_transcript_voids_the_result(rate, is_void):
    rows = {"faster-whisper": {"word_error_rate": 0.05}, "omni": {"word_error_rate": rate}}
    assert bool(suites.SHORT_BASE.fault("speech", {"contenders": rows})) == is_void


def test_a_missing_peer_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setattr(Host, "version", lambda _, name: None if name == "faster-whisper" else "1")
    with pytest.raises(OmniError, match=r"needs faster-whisper\. Run `uv sync --group bench`"):
        list(suites.SHORT_BASE.run(RUN))


def test_an_interruption_leaves_nothing_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder("speech", interrupted)
    folder = cached_folder("speech", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.parent.rglob("*")] == ["speech", "whole"]
    assert cached_folder("speech", interrupted) == folder
