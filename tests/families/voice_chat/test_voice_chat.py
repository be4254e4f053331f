"""Whisper, SmolLM2 and Piper, with real weights: chained, and each alone."""

import wave
from dataclasses import replace

import numpy as np
import pytest

from omni_core import Omni, explain
from omni_core.api import Audio, InputError, Segment, Text, Transcript
from omni_core.cli import main
from omni_core.kernels.platforms import open_platform, substitute
from omni_core.kernels.selection import Selector
from omni_core.media.audio_writer import write_audio
from support.deploy import backends
from support.speech import spoken
from support.text import SMOL

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def question(tmp_path_factory):
    write_audio(spoken(QUESTION), path := tmp_path_factory.mktemp("sound") / "question.wav")
    return path


@pytest.fixture(scope="module")
def chat():
    with Omni("voice-chat", platform="cpu") as omni:
        yield omni


def test_text_waits_for_the_transcript_and_speech_for_one_sentence(chat):
    options = {"min_tokens": 64, "max_tokens": 64, "seed": 1}
    chunks = list(chat.stream(input=spoken("Tell me three facts about cats."), **options))
    kinds = [type(chunk) for chunk in chunks]
    assert kinds[:2] == [Segment, Transcript]
    assert kinds.count(Audio) > 1
    assert Text in kinds[kinds.index(Audio) :], "speech began only after the whole answer"
    (result,) = chat.generate(input=spoken("Tell me three facts about cats."), **options)
    assert (result.transcript, result.finish_reason) == (chunks[1].text, "length")
    assert result.text == "".join(chunk.text for chunk in chunks if isinstance(chunk, Text))
    pieces = [chunk.waveform for chunk in chunks if isinstance(chunk, Audio)]
    assert np.array_equal(result.audio.waveform, np.concatenate(pieces, axis=1))
    assert result.timings.keys() == {"first_text", "first_audio", "total"}
    assert "\nmodel: platform cpu" in explain(chat).partition("Stage 1 (text)")[2]


def test_a_typed_question_skips_whisper_and_a_sample_is_the_same_in_any_company(chat):
    options = {"temperature": 1.0, "max_tokens": 5, "speed": 2.0}
    (together,) = chat.generate(QUESTION, n=3, seed=4, **options)
    (alone,) = chat.generate(QUESTION, seed=6, **options)
    assert (alone.text, alone.transcript) == (together.texts[2], None)
    assert np.array_equal(alone.audio.waveform, together.audios[2].waveform)


def test_silence_and_bad_options_are_refused_and_the_next_request_works(chat, question):
    with pytest.raises(InputError, match="No words were heard"):
        chat.generate(input=(np.zeros(16000, np.float32), 16000))
    with pytest.raises(InputError, match="`speed` must be"):
        chat.stream(input=question, speed=100)
    assert "Paris" in chat.generate(input=question, max_tokens=10)[0].text


def test_each_model_works_alone(question, tmp_path, capsys):
    assert main(["generate", "openai/whisper-tiny", "--input", str(question)]) == 0
    assert capsys.readouterr().out == f"{QUESTION}\n"
    answer, speech = tmp_path / "answer.txt", tmp_path / "speech.wav"
    assert main(["generate", SMOL, "--prompt", QUESTION, "-o", str(answer)]) == 0
    assert answer.read_text() == "The capital of France is Paris.\n"
    assert main(["generate", "rhasspy/piper-voices", "--prompt", "Hello.", "-o", str(speech)]) == 0
    with wave.open(str(speech)) as file:
        assert (file.getframerate(), file.getnframes() > 5000) == (22050, True)
    assert main(["generate", SMOL, "--prompt", "Hi", "-o", str(speech)]) == 2
    assert "Cannot write text as .wav" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["cpu", "cuda", "rocm", "npu", "xpu"])
def test_running_stages_report_the_resolved_settings(name, tmp_path, checkpoint):
    """A stand-in: each backend's own record and defaults, with the stages run on this processor."""
    (file := tmp_path / "deploy.yaml").write_text(f"""
stages:
  - {{stage_id: 0, model: openai/whisper-tiny, language: en, max_num_seqs: 2}}
  - {{stage_id: 1, model: "{checkpoint("llama")}", engine: embedded, max_model_len: 100}}
  - {{stage_id: 2, model: "{checkpoint("stable_diffusion")}", offload: layer, vae_use_tiling: true}}
platforms:
  {name}:
    stages: [{{stage_id: 1, max_num_seqs: 3, max_num_batched_tokens: 50, enforce_eager: true}}]
""")
    record = replace(backends()[name], device_type="cpu")
    stand_in = Selector(record, open_platform("reference").platform)
    with substitute(stand_in), Omni(deploy=file, platform=name) as omni:
        compared = set()
        for stage, running in zip(
            omni._runtime.deployment.stages, omni.status()["stages"], strict=True
        ):
            for key, value in running["effective"].items():
                if stage.values.get(key) not in (None, {}):
                    assert value == stage.values[key], f"stage {stage.stage_id}: {key}"
                    compared.add(key)
    assert compared >= {"dtype", "enable_prefix_caching", "max_num_batched_tokens", "offload"}
