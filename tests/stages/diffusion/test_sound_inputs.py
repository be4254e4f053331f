"""Sounds as inputs to the pipelines that make only sound."""

import json
import wave

import diffusers
import numpy as np
import pytest
import soxr
import torch

from omni_core import Omni
from omni_core.api import InputError
from omni_core.media.audio_writer import encode_audio
from support.command import generate
from support.video_and_sound import saved, tone
from sweep.case import PROMPT, picture
from sweep.cases.sound import RATE, recording

STEPS = {"num_inference_steps": 2}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture(scope="module")
def stable_audio_3(root):
    with Omni(saved("StableAudio3Pipeline", root)) as omni:
        yield omni


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("StableAudio3AudioToAudioPipeline", {"init_noise_level": 0.5}),
        ("StableAudio3InpaintPipeline", {"mask_start_seconds": 0.1, "mask_end_seconds": 0.2}),
    ],
)
def test_a_mono_sound_of_another_rate_goes_to_the_sibling(stable_audio_3, root, kind, options):
    sound = tone(11025, 0.4)
    (result,) = stable_audio_3.generate(PROMPT, input=sound, seed=3, **STEPS, **options)

    samples = torch.from_numpy(soxr.resample(sound.waveform[0], 11025, RATE)).expand(1, 2, -1)
    pipeline = getattr(diffusers, kind).from_pretrained(saved("StableAudio3Pipeline", root))
    generator = torch.Generator().manual_seed(3)
    output = pipeline(PROMPT, audio=samples, duration=0.4, generator=generator, **STEPS, **options)
    assert (result.audio.sample_rate, result.audio.waveform.shape) == (RATE, (2, 1600))
    np.testing.assert_allclose(result.audio.waveform, output.audios[0], atol=1e-3)


def test_a_length_that_is_asked_for_is_honoured(stable_audio_3):
    for seconds in (0.125, 0.5):
        (result,) = stable_audio_3.generate(PROMPT, input=recording(), duration=seconds, **STEPS)
        assert result.audio.waveform.shape == (2, seconds * RATE)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("StableAudioPipeline", {"input": recording(seconds=1)}, "over 0.512 seconds long"),
        ("StableAudioPipeline", {"input": [recording()] * 2}, "one sound there, not 2"),
        ("StableAudioPipeline", {"input": np.zeros(99)}, "does not say its sample rate"),
        ("StableAudioPipeline", {"input": picture().tobytes()}, "not a sound file"),
        ("LongCatAudioDiTPipeline", {"audio_duration_s": 31}, "at most 30 seconds"),
        ("LongCatAudioDiTPipeline", {"input": recording()}, "takes no input sound"),
        ("AceStepPipeline", {"input": recording()}, "set `task_type`"),
        (
            "AceStepPipeline",
            {"input": recording(), "task_type": "repaint", "audio_duration": 2},
            "as long as its input",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(root, kind, options, words):
    with Omni(saved(kind, root)) as omni, pytest.raises(InputError, match=words):
        omni.generate(PROMPT, **STEPS, **options)


def test_the_command_starts_from_a_file_within_a_memory_plan(root, tmp_path):
    (tmp_path / "in.flac").write_bytes(encode_audio(tone(44100, 0.3), "flac"))
    flags = ["--input", tmp_path / "in.flac", "--prompt", PROMPT, "--steps", 2]
    flags += ["--max-memory", "2G", "--offload", "module", "--output", tmp_path / "out.wav"]
    assert generate(saved("StableAudioPipeline", root), *flags) == 0
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert (file.getnchannels(), file.getframerate(), file.getnframes()) == (2, RATE, 1200)


def test_one_stage_reworks_the_sound_of_another(stable_audio_3, root, tmp_path):
    first, second = STEPS | {"duration": 0.25}, STEPS | {"init_noise_level": 0.5}
    stage = {"kind": "diffusion", "model": saved("StableAudio3Pipeline", root)}
    stages = [
        {**stage, "stage_id": index, "default_sampling_params": options}
        for index, options in enumerate((first, second))
    ]
    (tmp_path / "chain.yaml").write_text(json.dumps({"stages": stages}))
    with Omni(deploy=tmp_path / "chain.yaml") as omni:
        (result,) = omni.generate(PROMPT, seed=3)
    (draft,) = stable_audio_3.generate(PROMPT, seed=3, **first)
    (expected,) = stable_audio_3.generate(PROMPT, input=draft.audio, seed=3, **second)
    np.testing.assert_array_equal(result.audio.waveform, expected.audio.waveform)
