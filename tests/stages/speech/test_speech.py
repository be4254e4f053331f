import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from omni_core.api import Audio, InputError, OmniError, Progress, Request, Text
from omni_core.stages.speech import stage as speech
from omni_core.stages.speech import voices
from omni_core.stages.speech.sentences import MAX_SENTENCE, SentenceSplitter
from omni_core.stages.speech.stage import SpeechStage
from omni_core.stages.speech.voices import DEFAULT_VOICE, MAX_PHONEMES, VoiceCatalog, is_voice_model
from support.speech import VOICES, Watched, build, heard, outputs, speaker, spoken, words

TEXT = "Good morning. How are you?"
SPLITS = [
    "One.| Two!| Three?!| Four",
    "Dr. Smith paid $3.50 to Mrs. Jones.| She left.",
    "J. R. R. Tolkien saw the U.S. Army, e.g. Patton.| It was 1944.| Then peace.",
    "So do I.| The rest is pears, figs, etc. and nuts, etc.| They keep.",
    "Steps:|\n1. Mix it.|\r\n2. Bake it.| 3. Eat|\n\n- Done",
    "Do this: 1. Mix.| Then rest.",
    'He said "Stop."| She ran.| "Why?" he asked.| (Nobody knew.)| **Fine.**| End',
    "Well... maybe...| No.| See No. 5 in main.py at 5 p.m. today.",
    "Use plan B.|\nGo",
    "你好。|他说「好。」|再见\uff01|好",
]


def split(pieces):
    splitter = SentenceSplitter()
    return [sentence for piece in pieces for sentence in splitter.feed(piece)] + splitter.finish()


def cut(text, generator):
    places = sorted(generator.choices(range(len(text) + 1), k=generator.randrange(len(text) + 1)))
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]


@pytest.mark.parametrize("marked", SPLITS)
def test_sentences(marked):
    text, expected = marked.replace("|", ""), [part.strip() for part in marked.split("|")]
    assert split([text]) == split(text) == expected


def test_a_sentence_is_released_by_the_character_after_it():
    splitter = SentenceSplitter()
    assert [splitter.feed(piece) for piece in ("It is 3.", "5.", " ")] == [[], [], ["It is 3.5."]]


def test_the_cut_of_the_pieces_changes_nothing():
    generator = random.Random(0)
    parts = [*" ".join(SPLITS).replace("|", "").split(" "), *'.!"\n\u2028 ', "so " * 70, "x" * 290]
    for _ in range(300):
        chosen = generator.choices(parts, k=generator.randrange(40))
        text = "".join(part + generator.choice(["", " ", " "]) for part in chosen)
        whole = split([text])
        assert split(cut(text, generator)) == whole
        assert "".join("".join(whole).split()) == "".join(text.split())
        assert all(0 < len(sentence) <= MAX_SENTENCE for sentence in whole)


def test_an_endless_sentence_is_cut_at_a_clause_or_a_word():
    assert SentenceSplitter().feed("word " * 30 + "end, " + "word " * 40) == ["word " * 30 + "end,"]
    assert set(" ".join(split(["seven " * 200])).split()) == {"seven"}


def said(stage=None, sample=0, **request):
    chunks = outputs(stage or speaker(), **request)
    return [chunk.waveform.tobytes() for chunk in chunks if chunk.sample == sample]


@pytest.mark.parametrize("voice", [None, "en_US-john-medium", "en_GB-cori-high"])
def test_whisper_hears_what_each_voice_says(voice):
    sound = spoken(TEXT, voice)
    assert words(heard(sound)) == words(TEXT)
    assert (sound.waveform.dtype, np.abs(sound.waveform).max()) == (np.float32, 1)
    assert voice is None or not np.array_equal(sound.waveform, spoken(TEXT).waveform)


def test_a_seed_gives_the_same_sound_alone_and_among_others():
    alone = [said(prompt=TEXT, seed=seed) for seed in (5, 6)]
    assert len(alone[0]) == 2
    assert alone[0] != alone[1]
    assert said(prompt=TEXT, seed=5, n=2, sample=1) == alone[1]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: said(prompt=TEXT, seed=seed), (5, 6, 5, 6))) == alone * 2


def test_without_noise_the_changed_graph_equals_pipers(monkeypatch):
    voice = speaker()._default_voice
    from piper import PiperVoice, SynthesisConfig

    stock = PiperVoice.load(*VoiceCatalog(VOICES).files(DEFAULT_VOICE))
    [expected] = stock.synthesize("Good morning.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    monkeypatch.setattr(torch, "randn", lambda size, **_: torch.zeros(size))
    [ids] = voice.phrases("Good morning.")
    np.testing.assert_allclose(voice.say(ids, 1, None), expected.audio_float_array, atol=1e-3)


def test_streamed_samples_sound_like_whole_text():
    pieces = [Text(sample=i, text=piece) for piece in cut(TEXT, random.Random(1)) for i in (1, 0)]
    upstream = [Progress(step=0, total=1), *pieces, Text(sample=1, text="", finish_reason="stop")]
    for sample in (0, 1):
        streamed = said(upstream=upstream, prompt="Not this.", n=2, sample=sample)
        assert streamed == said(prompt=TEXT, seed=sample)


def test_it_speaks_in_its_turn_before_the_text_ends_and_can_be_stopped(monkeypatch):
    stage, cores, events = speaker(), Watched(), []
    say = stage._default_voice.say
    monkeypatch.setattr(stage, "_cores", cores)
    monkeypatch.setattr(
        stage._default_voice, "say", lambda *a: (events.append(cores.held), say(*a))[1]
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
    assert max(map(len, many)) <= 2 * MAX_PHONEMES + 3


def test_combining_accents_and_no_break_spaces_sound_like_the_usual_ones():
    assert said(prompt="A cafe\u0301,\u00a0please.") == said(prompt="A caf\u00e9, please.")


def memory_in_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def test_a_long_slow_sentence_takes_bounded_memory_and_gives_it_back():
    sentence = ("the quick brown fox jumps over the lazy dog and " * 7)[:296] + "."
    stage, chunks = speaker(), []

    def stop_after_one_phrase(chunk):  # The others are no longer, and would only add time.
        chunks.append(chunk)
        if len(chunks) == 2:
            raise KeyboardInterrupt

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = memory_in_mib("VmRSS")
    with pytest.raises(KeyboardInterrupt):
        stage.run(Request(seed=0, prompt=sentence, options={"speed": 0.25}), stop_after_one_phrase)
    assert memory_in_mib("VmHWM") - before < 650
    assert memory_in_mib("VmRSS") - before < 100


def test_speed():
    slow, fast = (said(prompt="Good morning.", options={"speed": s})[0] for s in (0.5, 2))
    assert len(slow) > 2 * len(fast)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": " \n"}, "no text"),
        ({"prompt": None}, "no text"),
        ({"input": b"sound"}, "no input"),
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
        speech, "Voice", lambda file, _: loaded.append(file.stem) or stage._default_voice
    )
    several = build(SpeechStage, tmp_path)
    for name in ("bert", "bert", "cleo", "anna", "bert"):
        said(several, upstream=[], options={"voice": name})
    assert loaded == ["anna", "bert", "cleo", "bert"]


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
