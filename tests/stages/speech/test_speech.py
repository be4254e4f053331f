import io
import json
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from omni_core.api import Audio, InputError, OmniError, Progress, Request, Text
from omni_core.stages.speech import reading, voices
from omni_core.stages.speech import stage as speech
from omni_core.stages.speech.markdown import Pause
from omni_core.stages.speech.piper_narrator import _position_after
from omni_core.stages.speech.piper_voice import MAX_PHONEMES
from omni_core.stages.speech.source import MAX_TEXT_BYTES, text_of
from omni_core.stages.speech.stage import SpeechStage
from omni_core.stages.speech.voices import DEFAULT_VOICE, VoiceCatalog, is_voice_model
from support.server import serving
from support.speech import VOICES, Watched, build, heard, outputs, speaker, spoken, words
from support.streams import cut

RATE = 22050
TEXT = "Good morning. How are you?"
LONG_SENTENCE = "A rainbow forms when sunlight passes through drops of water in the air."


def sound_of(stage=None, **request):
    return np.concatenate([chunk.waveform[0] for chunk in outputs(stage or speaker(), **request)])


def said(stage=None, sample=0, **request):
    chunks = outputs(stage or speaker(), **request)
    return [chunk.waveform.tobytes() for chunk in chunks if chunk.sample == sample]


@pytest.mark.parametrize("voice", [None, "en_US-john-medium", "en_GB-cori-high"])
def test_whisper_hears_what_each_voice_says(voice):
    sound = spoken(TEXT, voice)
    assert words(heard(sound)) == words(TEXT)
    assert sound.waveform.dtype == np.float32
    assert 0.07 < sound.waveform.std() < 0.17, "every voice is about as loud"
    assert np.abs(sound.waveform).max() <= 1
    assert voice is None or not np.array_equal(sound.waveform, spoken(TEXT).waveform)


def test_a_seed_gives_the_same_sound_alone_and_among_others():
    alone = [said(prompt=TEXT, seed=seed) for seed in (5, 6)]
    assert alone[0] != alone[1]
    assert said(prompt=TEXT, seed=5, n=2, sample=1) == alone[1]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: said(prompt=TEXT, seed=seed), (5, 6, 5, 6))) == alone * 2


def test_without_noise_the_windows_of_the_split_graph_equal_pipers_sound(monkeypatch):
    voice = speaker()._default_voice
    from piper import PiperVoice, SynthesisConfig

    stock = PiperVoice.load(*VoiceCatalog(VOICES).files(DEFAULT_VOICE))
    [expected] = stock.synthesize(
        LONG_SENTENCE, SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    )
    monkeypatch.setattr(torch, "randn", lambda size, **_: torch.zeros(size))
    [phonemes] = voice.phrases(LONG_SENTENCE)
    latents, _ = voice.encode(phonemes, 0, 1, None)
    windows = [voice.decode(latents, *ends) for ends in ((0, 40), (40, 120), (120, latents.frames))]
    np.testing.assert_allclose(np.concatenate(windows), expected.audio_float_array, atol=1e-4)


def test_streamed_samples_sound_like_whole_text():
    text = "Yes. **Rain** falls when the drops grow too heavy."
    pieces = [Text(sample=i, text=piece) for piece in cut(text, random.Random(1)) for i in (1, 0)]
    upstream = [Progress(step=0, total=1), *pieces, Text(sample=1, text="", finish_reason="stop")]
    for sample in (0, 1):
        streamed = said(upstream=upstream, prompt="Not this.", n=2, sample=sample)
        assert streamed == said(prompt=text, seed=sample)


def test_a_fast_writer_is_heard_in_mid_sentence_and_a_slow_one_is_not(monkeypatch):
    def written(seconds_per_word):
        """Returns the sound, and how many words had been written when it began."""
        clock = SimpleNamespace(monotonic=count(0, seconds_per_word).__next__)
        monkeypatch.setattr(reading, "time", clock)
        events = []

        def upstream():
            for word in LONG_SENTENCE.split():
                events.append(word)
                yield Text(sample=0, text=f"{word} ")

        speaker().run(Request(seed=0, upstream=upstream()), events.append)
        events = [event for event in events if isinstance(event, str | Audio)]
        sounds = [event.waveform for event in events if isinstance(event, Audio)]
        return np.concatenate(sounds, 1), [type(event) for event in events].index(Audio)

    (fast, words_before_fast), (slow, words_before_slow) = written(0.01), written(0.5)
    assert (words_before_fast, words_before_slow) == (5, 13)
    assert np.array_equal(fast, slow)
    assert words(heard((fast[0], RATE)))[1:] == words(LONG_SENTENCE)[1:]


def test_a_sentence_goes_on_after_words_that_its_end_has_changed():
    assert _position_after(list("I reed it "), list("I red it last year")) == len("I red it ")


def test_it_speaks_in_its_turn_before_the_text_ends_and_can_be_stopped(monkeypatch):
    stage, cores, events = speaker(), Watched(), []
    decode = stage._default_voice.decode
    monkeypatch.setattr(stage, "_cores", cores)
    monkeypatch.setattr(
        stage._default_voice, "decode", lambda *a: (events.append(cores.held), decode(*a))[1]
    )

    def upstream():
        for piece in ("Hello.", " It", " rains."):
            assert not cores.held
            events.append(piece)
            yield Text(sample=0, text=piece)

    def emit(chunk):
        assert not cores.held
        if isinstance(chunk, Audio):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage.run(Request(seed=0, upstream=upstream()), emit)
    assert events == ["Hello.", " It", True]
    assert said(prompt="Hello.")


@pytest.mark.parametrize("texts", [[], [""], [" \n"], ["... --- ?!"]])
def test_nothing_to_say_gives_a_sound_of_no_length(texts):
    [sound] = outputs(speaker(), upstream=[Text(sample=0, text=text) for text in texts])
    assert (sound.waveform.shape, sound.sample_rate) == ((1, 0), 22050)


def test_text_stays_text():
    phrases = speaker()._default_voice.phrases
    assert phrases("Say [[cheese]] now") == phrases("Say [cheese] now")
    assert phrases("[[[cheese") == phrases("cheese")
    assert phrases("one\0two\x01three\ud800") == phrases("one two three")
    many = phrases("777777777 " * 29)
    assert len(many) > 1
    assert max(map(len, many)) <= MAX_PHONEMES


def test_combining_accents_and_no_break_spaces_sound_like_the_usual_ones():
    assert said(prompt="A cafe\u0301,\u00a0please.") == said(prompt="A caf\u00e9, please.")


def memory_in_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def test_a_long_slow_sentence_takes_bounded_memory_and_gives_it_back():
    sentence = ("the quick brown fox jumps over the lazy dog and " * 7)[:296] + "."
    stage = speaker()

    def stop_after_a_full_window(chunk):  # The others are no longer, and would only add time.
        if isinstance(chunk, Audio) and chunk.waveform.shape[1] > 8 * RATE:
            raise KeyboardInterrupt

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = memory_in_mib("VmRSS")
    with pytest.raises(KeyboardInterrupt):
        stage.run(
            Request(seed=0, prompt=sentence, options={"speed": 0.25}), stop_after_a_full_window
        )
    assert memory_in_mib("VmHWM") - before < 650
    assert memory_in_mib("VmRSS") - before < 100


def test_speed_is_a_true_multiple():
    def sound_at(speed):
        return sound_of(prompt="Good morning, my friend. Come in.", options={"speed": speed})

    usual = len(sound_at(1))
    for speed in (0.5, 4, 2):
        sound = sound_at(speed)
        assert usual / len(sound) == pytest.approx(speed, rel=0.04)
    assert words(heard((sound, RATE)))[:2] == ["good", "morning"]


def test_a_heading_pauses_and_a_wrapped_line_does_not():
    plain = sound_of(prompt="Rain. It is wet.")
    assert np.array_equal(sound_of(prompt="Rain. It\nis wet."), plain)
    longer_by = len(sound_of(prompt="## Rain\nIt is **wet**.")) - len(plain)
    assert longer_by / RATE == pytest.approx(Pause.HEADING.value - Pause.SENTENCE.value, abs=1e-3)


def test_whisper_hears_markdown_and_amounts_as_they_were_meant():
    text = heard(spoken("## Shopping\n\n- **Fresh apples** cost $500 in World War II"))
    assert " ".join(words(text)[1:]) == "fresh apples cost 500 in world war ii"
    assert "$500" in text


def test_a_text_file_in_any_form_sounds_like_its_text(tmp_path):
    data = b"\xef\xbb\xbf# Caf\xc3\xa9\r\n"
    (path := tmp_path / "chapter.md").write_bytes(data)
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    expected = said(prompt="Caf\u00e9.")
    with os.fdopen(reader, "rb") as pipe, path.open(encoding="utf-8") as text_file:
        for source in (path, str(path), data, io.BytesIO(data), text_file, pipe):
            speaker().check(Request(seed=0, input=source))
            assert said(input=source) == expected


def test_a_file_that_gives_a_little_at_a_time_is_read_to_its_end():
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(2)

    assert text_of(Request(seed=0, input=Trickle(TEXT.encode()))) == TEXT


def test_a_long_text_reports_progress_and_is_spoken_before_it_is_all_parsed():
    chunks = []
    text = "Yes." + " " * 2000 + "No."
    speaker().run(Request(seed=0, input=text.encode()), chunks.append)
    progress = [chunk for chunk in chunks if isinstance(chunk, Progress)]
    assert progress[-1] == chunks[-1] == Progress(step=2007, total=2007, unit="character")
    kinds = [type(chunk) for chunk in chunks]
    assert kinds.index(Audio) < kinds.index(Progress)
    assert len(progress) > 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": " \n"}, "no text"),
        ({"prompt": None}, "no text"),
        ({"input": b"Hello."}, "only one of them"),
        ({"prompt": None, "input": b"RIFF\0\0"}, "not UTF-8 text"),
        ({"prompt": None, "input": "Caf\u00e9".encode("cp1252")}, "not UTF-8 text"),
        ({"prompt": None, "input": "Hello".encode("utf-16")}, "not UTF-8 text"),
        ({"prompt": None, "input": b"\xef\xbb\xbf\r\n"}, "is empty"),
        ({"prompt": None, "input": b"a" * (MAX_TEXT_BYTES + 1)}, "over 5 MB"),
        ({"prompt": None, "input": "Say this."}, "text itself as the prompt"),
        ({"prompt": None, "input": ["a.md", "b.md"]}, "not a list"),
        ({"options": {"speaker": "anna"}}, "only one speaker"),
        ({"options": {"voice": f"{DEFAULT_VOICE}:0", "speaker": 0}}, "speaker once"),
        ({"options": {"voice": "../en_US-john-medium"}}, "not a voice's name"),
        ({"options": {"voice": ["a"]}}, "`voice` must be text"),
        ({"options": {"sped": 2}}, "Did you mean 'speed'"),
        *(({"options": {"speed": s}}, "0.25 to 4") for s in (0, 5, "2", True, float("nan"))),
    ],
)
def test_the_check_refuses(change, message):
    with pytest.raises(InputError, match=message):
        speaker().check(Request(seed=0, **{"prompt": TEXT, **change}))


def test_local_voices(tmp_path, monkeypatch):
    graph, config = VoiceCatalog(VOICES).files(DEFAULT_VOICE)
    assert not is_voice_model(str(tmp_path))
    with pytest.raises(InputError, match="no Piper voice"):
        build(SpeechStage, tmp_path)
    for name in ("anna", "bert", "cleo", "damaged"):
        (tmp_path / f"{name}.onnx").symlink_to(config if name == "damaged" else graph)
        (tmp_path / f"{name}.onnx.json").symlink_to(config)
    assert all(is_voice_model(str(model)) for model in (VOICES, tmp_path, tmp_path / "anna.onnx"))
    assert not any(map(is_voice_model, ("openai/whisper-tiny", "", "x" * 5000)))
    stage = build(SpeechStage, tmp_path / "bert.onnx")
    assert said(stage, prompt="Hello.") == said(prompt="Hello.")
    wanted = {"voice": "bert", "device": "cpu", "threads": torch.get_num_threads()}
    assert stage.effective().items() >= wanted.items()
    with pytest.raises(InputError, match="Choose from: bert"):
        said(stage, prompt="Hello.", options={"voice": "anna"})
    with pytest.raises(InputError, match="Could not load the voice"):
        build(SpeechStage, tmp_path, voice="damaged")

    loaded = []
    monkeypatch.setattr(speech, "MAX_VOICES", 2)
    monkeypatch.setattr(
        speech, "PiperModel", lambda file, _: loaded.append(file.stem) or stage._default_voice
    )
    several = build(SpeechStage, tmp_path)
    for name in ("bert", "bert", "cleo", "anna", "bert"):
        said(several, upstream=[], options={"voice": name})
    assert loaded == ["anna", "bert", "cleo", "bert"]


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """A stand-in: a real voice, with seeded speaker embeddings added where VITS adds its own."""
    import onnx

    folder = tmp_path_factory.mktemp("trio")
    graph, config = VoiceCatalog(VOICES).files(DEFAULT_VOICE)
    model = onnx.load(graph)
    nodes = model.graph.node
    for weight in model.graph.initializer:  # Its export gave the name "sid" to a weight.
        weight.name = "weight" if weight.name == "sid" else weight.name
    for node in nodes:
        node.input[:] = ["weight" if name == "sid" else name for name in node.input]
    [index] = [i for i, node in enumerate(nodes) if node.name == "/dec/conv_pre/Conv"]
    output, nodes[index].output[0] = nodes[index].output[0], "plain"
    nodes.insert(index + 1, onnx.helper.make_node("Add", ["plain", "embedding"], [output]))
    nodes.insert(0, onnx.helper.make_node("Gather", ["embeddings", "sid"], ["embedding"]))
    embeddings = np.random.default_rng(0).normal(0, 0.1, (3, 256, 1)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(embeddings, "embeddings"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("sid", onnx.TensorProto.INT64, [1]))
    onnx.save(model, folder / "trio.onnx")
    speakers = {"num_speakers": 3, "speaker_id_map": {"anna": 0, "bert": 1, "1": 2}}
    (folder / "trio.onnx.json").write_text(json.dumps(json.loads(config.read_text()) | speakers))
    return folder


def test_speakers_by_name_and_by_number(trio):
    stage = build(SpeechStage, trio, voice="trio:bert")

    def sound(**options):
        return sound_of(stage, prompt="Good morning.", options=options).tobytes()

    anna, bert, third = (sound(speaker=number) for number in range(3))
    assert len({anna, bert, third}) == 3
    assert sound() == sound(speaker="bert") == bert
    assert sound(voice="trio") == sound(voice="trio:anna") == sound(voice="trio:0") == anna
    assert sound(speaker="1") == third, "text is a name before it is a number"
    for speaker_name, message in (
        ("burt", "Did you mean 'bert'"),
        (3, "from 0 to 2"),
        (-1, "to 2"),
    ):
        with pytest.raises(InputError, match=message):
            stage.check(Request(seed=0, prompt="Hi.", options={"speaker": speaker_name}))


def test_a_client_names_a_speaker_in_the_voice_and_never_a_file(trio):
    with serving(trio) as server:

        def post(voice, text="Hello.", **fields):
            body = {"input": text, "voice": voice, "seed": 0, "response_format": "pcm", **fields}
            return server.http.post("/v1/audio/speech", json=body)

        assert post("trio:anna", language="en").content == post("alloy").content
        assert post("trio:bert").raise_for_status().content != post("alloy").content
        refusal = post("trio:burt")
        assert (refusal.status_code, "'bert'" in refusal.text) == (400, True)
        assert post("other:bert").json()["error"]["code"] == "voice_not_found"
        (path := trio / "a").write_bytes(b"\0")  # As a file, it would be refused.
        assert post("trio", str(path), speed=4).status_code == 200


@pytest.mark.parametrize(
    ("phoneme_type", "module", "extra"), [("japanese", "pyopenjtalk", "ja"), ("thai", "tltk", "th")]
)
def test_a_voice_without_its_phonemizer_is_refused_at_load(
    tmp_path, monkeypatch, phoneme_type, module, extra
):
    graph, config = VoiceCatalog(VOICES).files(DEFAULT_VOICE)
    (tmp_path / "voice.onnx").symlink_to(graph)
    settings = json.loads(config.read_text()) | {"phoneme_type": phoneme_type}
    (tmp_path / "voice.onnx.json").write_text(json.dumps(settings))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"piper-tts\[{extra}\]"):
        build(SpeechStage, tmp_path)


def test_downloaded_voices_are_listed_and_found_without_the_hub(tmp_path, monkeypatch):
    graph, config = VoiceCatalog(VOICES).files(DEFAULT_VOICE)
    for revision, speaker_name, is_whole in (
        ("a", "old", True),
        ("b", "new", True),
        ("b", "cut", False),
    ):
        folder = tmp_path / f"models--me--voices/snapshots/{revision}/en/en_US/{speaker_name}/low"
        folder.mkdir(parents=True)
        (folder / f"en_US-{speaker_name}-low.onnx.json").symlink_to(config)
        if is_whole:
            (folder / f"en_US-{speaker_name}-low.onnx").symlink_to(graph)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    catalog, english = VoiceCatalog("me/voices"), ["en_US", "English"]
    assert catalog.downloaded() == {"en_US-new-low": english, "en_US-old-low": english}
    assert catalog.files("en_US-old-low")[0].samefile(graph)


def test_a_missing_piper_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    with pytest.raises(OmniError, match=r"omni-core\[piper\]"):
        build(SpeechStage, VOICES)


def test_detecting_a_voice_imports_nothing_heavy():
    code = (
        f"import sys, {voices.__name__} as voices; assert voices.is_voice_model('a.onnx'); "
        "assert not {'torch', 'numpy', 'piper', 'onnxruntime'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
