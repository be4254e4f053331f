"""OmniVoice on tiny seeded weights, beside its makers' package. Whisper is the real one."""

import base64
import io
import json
import shutil
import sys
import wave

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_core import Omni
from omni_core.api import Audio, InputError, OmniError, Progress
from omni_core.cli import main
from omni_core.families.omnivoice.seeded import hum, load_stock, save_omnivoice
from omni_core.media.audio import read_audio
from omni_core.stages.transcribe.stage import TranscribeStage
from support.routes import calls_besides_linear
from support.server import serving
from support.speech import VOICES, WHISPER, encoded, spoken, words

TEXT, SAID, RATE = "Good day.", "This is how I sound", 24000
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_omnivoice(tmp_path_factory.mktemp("omnivoice"))


@pytest.fixture(scope="module")
def stock(folder):
    model = load_stock(folder)

    def say(seed, reference=None, text=TEXT, **options):
        voice = reference and model.create_voice_clone_prompt(reference, SAID)
        torch.manual_seed(seed)
        return model.generate(text, voice_clone_prompt=voice, num_step=4, **options)[0]

    return say


@pytest.fixture(scope="module")
def omni(folder):
    with Omni(folder, platform="cpu", transcribe_model=WHISPER, max_num_seqs=8) as running:
        yield running


@pytest.fixture
def seen(omni, monkeypatch):
    """What Whisper and the codec were given, and the texts that the model read."""
    found, model = {"whisper": [], "codec": [], "text": []}, omni._stage.components["model"]

    def watch(owner, name, key, pick):
        function = getattr(owner, name)

        def watched(*args, **kwargs):
            found[key].append(pick(*args, **kwargs))
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    watch(TranscribeStage, "run", "whisper", lambda _, request, emit: request.input.waveform[0])
    watch(model.audio_tokenizer, "encode", "codec", lambda sound: sound[0, 0].numpy())
    watch(model, "generate", "text", lambda voice_clone_prompt, **_: voice_clone_prompt.ref_text)
    omni._stage._references._prompts.clear()
    return found


def say(omni, text=TEXT, **changes):
    (result,) = omni.generate(text, **{"seed": 5, "num_inference_steps": 4} | changes)
    return result.audio.waveform[0]


def same(actual, expected):
    assert np.std(expected) > 0.01
    return actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-3)


def wav(samples, rate=RATE):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 2**15).astype("<i2").tobytes())
    return file.getvalue()


def test_each_clone_matches_the_makers(omni, stock, tmp_path):
    (path := tmp_path / "voice.wav").write_bytes(wav(hum(1, 44100), 44100))
    options = {"ref_audio": path, "ref_text": SAID, "num_inference_steps": 4}
    before, (result,) = calls_besides_linear(omni), omni.generate(TEXT, n=2, seed=5, **options)
    # The codec's one layer; then for each sample, two rows in two layers in four steps.
    assert calls_besides_linear(omni) - before == {"cpu.attention": 1 + 2 * 2 * 2 * 4}
    for i, audio in enumerate(result.audios):
        assert audio.sample_rate == RATE
        assert same(audio.waveform[0], stock(5 + i, str(path)))
    assert not same(result.audios[0].waveform, result.audios[1].waveform)
    assert not same(say(omni, input=(hum(1, pitch=900), RATE), ref_text=SAID), stock(5, str(path)))


def test_a_described_voice_matches_the_makers(omni, stock):
    options = {"speed": 2, "guidance_scale": 1}
    actual = say(omni, instructions="female, low pitch", language="de-DE", **options)
    assert same(actual, stock(5, instruct="female, low pitch", language="German", **options))
    assert not same(actual, say(omni, **options))


def test_a_long_text_is_said_in_several_passes(omni):
    chunks = list(omni.stream("It is a long way to go. " * 30, seed=0, num_inference_steps=1))
    assert sum(isinstance(chunk, Progress) for chunk in chunks) > 1
    assert chunks[-1].waveform.shape[1] > 30 * RATE


def test_a_reference_is_prepared_once_and_whisper_does_not_run(omni, seen):
    first = say(omni, input=(hum(1), RATE), ref_text=SAID, n=2)
    assert same(say(omni, ref_audio=wav(hum(1)), ref_text=SAID), first)
    assert (len(seen["codec"]), seen["whisper"]) == (1, [])


@pytest.mark.parametrize("blank", [None, " \n"])
def test_whisper_hears_what_the_codec_gets(omni, seen, blank):
    speech = spoken(QUESTION)
    quiet = np.pad(speech.waveform / 20, ((0, 0), (2 * speech.sample_rate, 0)))
    padded = Audio(sample=0, waveform=quiet, sample_rate=speech.sample_rate)
    file = encoded(padded, "mp3", "libmp3lame", 44100, "stereo")
    say(omni, ref_audio=file, ref_text=blank, n=2)
    (heard,), (coded,) = seen["whisper"], seen["codec"]
    assert np.array_equal(heard[: len(heard) // 960 * 960], coded)  # In whole frames.
    assert len(heard) / RATE < quiet.shape[1] / speech.sample_rate - 1.5
    assert words(seen["text"][0]) == words(QUESTION)


@pytest.mark.parametrize(
    "form",
    [
        lambda: (np.stack([hum(1, 48000)] * 2, axis=1), 48000),
        lambda: ((hum(1, 8000) * 2**15).astype(np.int16), 8000),
        lambda: (torch.from_numpy(hum(1, 383_999)), 383_999),
        lambda: io.BytesIO(wav(hum(1))),
        lambda: encoded(Audio(sample=0, waveform=hum(1)[None], sample_rate=RATE), "ogg", "libopus"),
    ],
)
def test_any_ordinary_form_gives_the_same_waveform(omni, seen, form):
    say(omni, ref_audio=form(), ref_text=SAID, num_inference_steps=1)
    assert np.corrcoef(seen["codec"][0][:20000], hum(1)[:20000])[0, 1] > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": (np.zeros(RATE), RATE)}, "silent"),
        ({"input": (hum(1) / 1e4, RATE), "ref_text": SAID}, "silent"),
        ({"input": (np.pad(hum(1), (20 * RATE, 0)), RATE)}, "silent"),
        ({"input": (np.random.default_rng(0).normal(0, 0.01, RATE), RATE)}, "No words"),
        ({"input": (hum(0.1), RATE)}, "under 0.5 s"),
        ({"input": (hum(61, 8000), 8000), "ref_text": SAID}, "over 60 s"),
        ({"input": b"not a sound"}, "not a sound file"),
        ({"input": b"", "ref_audio": b""}, "once"),
        ({"ref_text": SAID}, "Give both"),
        ({"ref_text": 7}, "must be text"),
        ({"input": (hum(2), RATE), "ref_text": "a", "text": "word " * 900}, "minutes"),
        ({"text": "word " * 900}, "Add punctuation"),
        ({"text": " "}, "no text"),
        ({"language": "Elvish"}, "no language"),
        ({"instructions": "cheerful"}, "cheerful.*british accent"),
        ({"speed": 0}, "speed"),
        ({"guidance_scale": 1e38}, "guidance_scale"),
        ({"voice": "amy"}, "voice"),
    ],
)
def test_bad_input_is_refused(omni, options, message):
    with pytest.raises(InputError, match=message):
        say(omni, **options)


def test_nothing_to_say_gives_no_sound(omni, monkeypatch):
    assert not len(say(omni, "..."))
    last = omni._stage.components["model"].audio_tokenizer.acoustic_decoder.conv2
    with last.register_forward_hook(lambda module, inputs, output: output * 0):
        assert not len(say(omni))


def test_a_cancelled_request_leaves_the_stage_as_it_was(omni):
    before, state = say(omni), torch.get_rng_state()
    stream = omni.stream(TEXT, num_inference_steps=10_000)
    assert isinstance(next(stream), Progress)
    stream.close()
    assert same(say(omni), before)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_default_voice_after_another_stage(folder, omni, tmp_path, seen):
    (tmp_path / "voice.wav").write_bytes(wav(hum(1)))
    voice = {"ref_audio": str(tmp_path / "voice.wav"), "ref_text": SAID}
    speaker = {"model": str(folder), "transcribe_model": WHISPER, "default_sampling_params": voice}
    stages = [{"stage_id": 0, "model": WHISPER}, {"stage_id": 1, **speaker}]
    (tmp_path / "echo.yaml").write_text(json.dumps({"stages": stages}))
    question = spoken(QUESTION)
    with Omni(deploy=tmp_path / "echo.yaml") as echo:
        (result,) = echo.generate(input=question, seed=5, num_inference_steps=4)
        assert same(result.audio.waveform[0], say(omni, result.text, **voice))
        # The default transcript is not that of another recording.
        assert same(say(echo, ref_audio=question), say(omni, ref_audio=question))


def test_what_cannot_load_says_why(folder, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="only for OmniVoice"):
        Omni(VOICES, transcribe_model=WHISPER)
    with pytest.raises(InputError, match="no named voices"):
        Omni(folder, voice="amy")
    file = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "heads" not in k}, file)
    with pytest.raises(InputError, match="tensors, such as audio_heads"):
        Omni(file.parent)
    monkeypatch.setitem(sys.modules, "omnivoice.models", None)
    with pytest.raises(OmniError, match=r"omni-core\[omnivoice\]"):
        Omni("omnivoice")


def test_the_command_runs_the_recipe_on_a_folder(folder, omni, tmp_path):
    (tmp_path / "voice.wav").write_bytes(wav(hum(1)))
    arguments = ["generate", str(folder), "--deploy", "omnivoice", "--prompt", TEXT, "--seed", "5"]
    arguments += ["--stage-overrides", json.dumps({"0": {"transcribe_model": WHISPER}}), "--debug"]
    arguments += ["--input", f"{tmp_path}/voice.wav", "--option", "ref_text=1984", "--steps", "4"]
    assert main([*arguments, "-o", f"{tmp_path}/said.wav"]) == 0
    said = np.concatenate(list(read_audio(tmp_path / "said.wav", RATE)))
    assert same(said, say(omni, input=(hum(1), RATE), ref_text="1984"))


def test_the_route_clones_and_refuses(folder, omni):
    def uri(file):
        return f"data:audio/wav;base64,{base64.b64encode(file).decode()}"

    question, overrides = encoded(spoken(QUESTION)), {"0": {"transcribe_model": WHISPER}}
    with serving(folder, "--max-steps", 8, "--stage-overrides", json.dumps(overrides)) as server:
        extra = {"ref_audio": uri(question), "ref_text": "", "seed": 5, "num_inference_steps": 4}
        speech = server.client.audio.speech.create(
            model=server.model, voice="alloy", input=TEXT, response_format="pcm", extra_body=extra
        )
        assert same(np.frombuffer(speech.content, "<i2") / 2**15, say(omni, ref_audio=question))
        for change, named in [
            ({"ref_audio": uri(wav(np.zeros(RATE)))}, "silent"),
            ({"ref_audio": __file__}, "data URI"),
            ({"num_inference_steps": 9}, "--max-steps"),
            ({"voice": "amy"}, "no voices"),
            ({"instructions": "cheerful"}, "cheerful"),
            ({"input": "word " * 800, "speed": 0.25}, "Add punctuation"),
        ]:
            refusal = server.http.post("/v1/audio/speech", json={"input": TEXT} | change)
            assert refusal.status_code == 400
            assert named in refusal.json()["error"]["message"]
        assert " ERROR " not in server.log
