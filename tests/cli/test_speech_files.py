"""Recordings to subtitles, and text files to sound, from the command line and from Python."""

import io
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile

from omni_core import Omni
from omni_core.api import Audio, InputError, Progress, Text
from omni_core.cli import prompts
from omni_core.cli.display import Display
from omni_core.runtime import omni as runtime
from omni_core.runtime.result import Result
from support.command import generate, piped
from support.ffmpeg import ffmpeg
from support.speech import VOICES, WHISPER, encoded, heard, spoken, words

QUESTION = "What is the capital of France?"
WEATHER = "The weather is very nice today."


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(name, text, seconds_before=0, seconds_after=0):
    sound = spoken(text)
    padding = seconds_before * sound.sample_rate, seconds_after * sound.sample_rate
    waveform = np.pad(sound.waveform, ((0, 0), padding))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(encoded(Audio(sample=0, waveform=waveform, sample_rate=22050)))
    return name


def cues_in(path):
    with av.open(path) as file:
        return [(cue.pts / 1000, bytes(cue).decode()) for cue in file.demux() if cue.size]


def test_a_lecture_becomes_subtitles_behind_a_progress_bar(tmp_path, capsys):
    record("talk.wav", QUESTION, 8, 22)
    ffmpeg("-f lavfi -i color=s=16x16:r=1 -i talk.wav -shortest lecture.mp4", tmp_path)
    assert generate(WHISPER, "--input", "lecture.mp4", "--beam-size", 2, "-o", "lecture.srt") == 0
    assert cues_in("lecture.srt") == [(pytest.approx(8, abs=0.5), QUESTION)]
    printed = capsys.readouterr()
    assert printed.out == f"{QUESTION}\nlecture.srt\n"
    assert re.search(r"Transcribing: 100%.* (3\d)/\1 seconds", printed.err)
    assert "seed" not in printed.err


def test_each_recording_gets_a_file_of_its_name(capsys):
    inputs = [record("a.wav", QUESTION), record("old/a.wav", WEATHER), "-", "quiet.take.wav"]
    soundfile.write("quiet.take.wav", np.zeros(16000), 16000)
    flags = [flag for name in inputs for flag in ("--input", name)]
    with piped(encoded(spoken("Good morning."))):
        assert generate(WHISPER, *flags, "-o", "cues/", "--format", "vtt") == 0
    found = {file.name: [text for _, text in cues_in(file)] for file in Path("cues").iterdir()}
    assert found == {
        "a-01.vtt": [QUESTION],
        "a-02.vtt": [WEATHER],
        "stdin.vtt": ["Good morning."],
        "quiet.take.vtt": [],
    }
    assert "quiet.take.wav: No speech" in capsys.readouterr().err


def test_text_has_times_only_when_they_are_asked_for(deploy_file, capsys):
    flags = "--input", record("talk.wav", "Good morning.", seconds_after=31)
    assert generate(WHISPER, *flags, "--seed", 0, "-o", "out/") == 0
    assert Path("out/text-0000.txt").read_text() == "Good morning.\n"
    assert capsys.readouterr().out == "Good morning.\nout/text-0000.txt\n"

    flags += "--option", "timestamps=true"
    assert generate(WHISPER, *flags, "-o", "talk.txt") == 0
    line = r"\[00:00:00\.\d{3} --> 00:00:0\d\.\d{3}\] Good morning.?\n"
    assert re.fullmatch(line, saved := Path("talk.txt").read_text())
    assert capsys.readouterr().out == f"{saved}talk.txt\n"

    assert generate(deploy_file({"kind": "transcribe", "model": WHISPER}, {}), *flags) == 0
    printed = capsys.readouterr()
    assert (f"Heard: {saved}" in printed.err, "-->" in printed.out) == (True, False)
    # Progress reaches the user, and the next stage gets only the text.
    assert ("Transcribing" in printed.err, words(printed.out)) == (True, ["good", "morning"])


def test_python_gives_a_result_for_each_recording():
    files = [record("a.wav", QUESTION), Path(record("b.wav", WEATHER))]
    pair = spoken(WEATHER).waveform[0], 22050
    with Omni(WHISPER) as omni:
        first, second, third = omni.generate(input=[*files, pair])
        (untimed,) = omni.generate(input=pair, timestamps=False)
        with pytest.raises(InputError, match="does not say its sample rate"):
            omni.generate(input=[0.0, 0.5])
        with pytest.raises(InputError, match="several prompts and several recordings"):
            omni.generate(["Paris", "London"], input=files)
    assert [each.text for each in (first, second, third, untimed)] == [QUESTION, *[WEATHER] * 3]
    assert second.save("out", format="srt") == [Path("out/b.srt")]
    assert Path("out/b.srt").read_text() == second.to_srt()
    assert first.save("first.VTT")[0].read_text() == first.to_vtt()
    (segment,) = json.loads(first.save("first.json")[0].read_text())["segments"]
    assert [word["word"] for word in segment["words"]] == QUESTION.split()
    with pytest.raises(InputError, match="has no times"):
        untimed.save("untimed.srt")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{VOICES} --prompt a -o a.srt", "Cannot write audio as .srt. Use .wav, .mp3"),
        ("voice-chat --input a.wav -o a.vtt", "as .vtt"),
        (f"{WHISPER} --input a.wav --format mp3", "Use .txt, .srt, .vtt, .json"),
        (f"{WHISPER} --input a.wav --option timestamps=false -o a.srt", "needs times"),
        (f"{WHISPER} --input a.wav --input a.txt -o a.srt", "-o out/ --format srt"),
        (f"{WHISPER} --input a.wav --format doc", "no format 'doc'"),
        (f"{WHISPER} --input a.wav --format srt -o a.vtt", "not that of a.vtt"),
        (f"{WHISPER} --input - --prompt -", "only once"),
        (f"{WHISPER} --input - -o stdin.txt", "would replace the input"),
        (f"{VOICES} --input a.md -o a.md", "as .md"),
        (f"{VOICES} --input a.txt -o a.txt", "would replace the input"),
    ],
)
def test_an_output_that_cannot_be_is_refused_before_the_load(command, message, capsys, monkeypatch):
    monkeypatch.setattr(runtime, "Pipeline", lambda *_: pytest.fail("The model was loaded."))
    for name in ("a.wav", "a.txt", "a.md"):
        Path(name).write_text("kept")
    with piped(b"kept"):
        assert generate(*command.split()) == 2
    assert message in capsys.readouterr().err


def test_standard_input_has_a_limit_and_must_not_be_empty(monkeypatch, capsys):
    monkeypatch.setattr(prompts, "MAX_STDIN_BYTES", 2**20)
    for data, message in ((bytes(2**20 + 1), "has over 1 MiB"), (b"", "is empty")):
        with piped(data):
            assert generate("./absent", "--input", "-") == 2
        assert message in capsys.readouterr().err
    with piped(b""), open("/dev/zero", "rb") as endless:  # noqa: PTH123
        os.dup2(endless.fileno(), 0)
        assert generate("./absent", "--input", "-") == 2
    assert "has over 1 MiB" in capsys.readouterr().err


def test_chapters_are_read_aloud_from_files_and_from_standard_input():
    Path("chapter.md").write_text(f"## {QUESTION}\n")
    assert generate(VOICES, "--input", "chapter.md", "--seed", 0, "-o", "chapter.mp3") == 0
    assert words(heard(Path("chapter.mp3"))) == words(QUESTION)
    with piped(Path("chapter.md").read_bytes()):
        flags = "--input", "chapter.md", "--input", "-", "--seed", 0, "--format", "mp3"
        assert generate(VOICES, *flags) == 0
    for name in ("out/chapter.mp3", "out/stdin.mp3"):
        assert Path(name).read_bytes() == Path("chapter.mp3").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "subtype"),
    [
        ("wav", "PCM_16"),
        ("mp3", "MPEG_LAYER_III"),
        ("flac", "PCM_16"),
        ("opus", "OPUS"),
        ("OGG", "OPUS"),
    ],
)
def test_a_sound_file_states_its_true_length(suffix, subtype, monkeypatch):
    monkeypatch.setattr("omni_core.media.audio_writer._SECONDS_AT_A_TIME", 1)
    sound = spoken(QUESTION)
    (path,) = Result(seed=0, audios=[sound]).save(f"said.{suffix}")
    info = soundfile.info(path)
    assert info.subtype == subtype
    assert info.format == {"opus": "OGG"}.get(suffix, suffix.upper())
    assert info.duration == pytest.approx(sound.waveform.size / 22050, abs=0.001)
    with av.open(path) as file:
        assert file.duration / 1e6 == pytest.approx(info.duration, abs=0.1)


def test_a_bar_never_overwrites_streamed_text(monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr("omni_core.cli.display.input_paths", lambda runs: {})
    display = Display([SimpleNamespace(position=0, first_sample=0, sample_count=1)], 0, None, False)
    for step, text in ((30, "One."), (60, " Two."), (90, " Three.")):
        display.show(Text(sample=0, text=text))
        display.show(Progress(step=step, total=90, unit="second"))
    display.show(Text(sample=0, text="", finish_reason="stop"))
    display.show(Progress(step=5, total=10, unit="character"))
    display.close()
    screen = []
    for line in terminal.getvalue().split("\n"):
        visible = ""
        for stroke in line.split("\r"):
            visible = stroke + visible[len(stroke) :]
        screen.append(visible.rstrip())
    assert screen[:3] == ["One.", "Two.", "Three."]
    assert re.match(r"Transcribing: 100%.* 90/90 seconds", screen[3])
    assert re.match(r"Speaking:  50%.* 5/10 characters", screen[4])
