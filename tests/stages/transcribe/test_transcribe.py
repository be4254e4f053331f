import difflib

import numpy as np
import pytest
import soxr
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from omni_core import explain
from omni_core.api import InputError, Request, Segment, Text
from omni_core.config.settings import Settings
from omni_core.stages.transcribe.stage import TranscribeStage, windows
from omni_core.stages.transcribe.timestamps import spans_of
from support.speech import WHISPER, Watched, build, encoded, heard, listener, outputs, spoken, words

QUESTION = "What is the capital of France?"
STORY = (
    "The old farmer walked down to the river before the sun came up. His dog ran ahead of him and "
    "barked at the birds. The water was cold and the stones were covered with green moss. He sat "
    "under a tall tree and opened his basket. There was bread and cheese and a bottle of milk "
    "inside. After breakfast he began to repair the wooden bridge. A young woman came along the "
    "road with a heavy bag of books. She asked him how far it was to the nearest town. He told her "
    "that she would be there before dinner. They talked about the weather and the price of apples. "
    "Then the rain started and they both ran to the little house on the hill. His wife had made a "
    "fire and the kitchen was warm. Nobody wanted to leave until the storm was over."
)


@pytest.fixture(scope="module")
def stock():
    return (
        WhisperForConditionalGeneration.from_pretrained(WHISPER),
        WhisperProcessor.from_pretrained(WHISPER),
    )


@pytest.mark.parametrize(
    ("options", "prompt"),
    [({}, None), ({}, "paris, lyon and nice"), ({"language": "German", "task": "translate"}, None)],
)
def test_the_tokens_are_those_of_stock_generate(stock, options, prompt):
    model, processor = stock
    samples = soxr.resample(spoken(QUESTION).waveform[0], 22050, 16000)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt") if prompt else None
    expected = model.generate(features, prompt_ids=prompt_ids, **options)[0].tolist()
    [text] = outputs(listener(), input=(samples, 16000), prompt=prompt, options=options)
    assert list(text.tokens) == expected
    assert text.text == processor.decode(expected, skip_special_tokens=True).strip()
    assert text.finish_reason == "stop"


@pytest.mark.parametrize(("seconds", "prompt"), [(9, "a farm"), (29.9, None)])
def test_the_segments_are_those_of_stock_generate(stock, seconds, prompt):
    model, processor = stock
    samples = soxr.resample(spoken(STORY).waveform[0], 22050, 16000)[: int(seconds * 16000)]
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt") if prompt else None
    asked = {"prompt_ids": prompt_ids, "return_timestamps": True, "return_segments": True}
    expected = model.generate(features, **asked)["segments"][0]
    chunks, options = [], {"timestamps": True}
    request = Request(seed=0, input=(samples, 16000), prompt=prompt, options=options)
    listener().run(request, chunks.append)
    found = [chunk for chunk in chunks if isinstance(chunk, Segment)]
    assert len(found) > 1
    assert [(segment.start, segment.end, segment.text) for segment in found] == [
        (
            pytest.approx(float(segment["start"])),
            pytest.approx(min(float(segment["end"]), seconds)),
            processor.decode(segment["tokens"], skip_special_tokens=True),
        )
        for segment in expected
        if segment["start"] < seconds  # It goes on to listen to its own padding.
    ]
    assert chunks[-1].text == "".join(segment.text for segment in found).strip()


@pytest.mark.parametrize(
    ("tokens", "spans", "resume"),
    [
        ([100, 1, 2, 110, 115, 3, 120], [(0, [1, 2], 10), (15, [3], 20)], None),
        ([105, 1, 110, 110], [(5, [1], 10)], 10),
        ([100, 1, 110, 112, 2], [(0, [1], 10)], 10),
        ([105, 1, 2], [(5, [1, 2], 1500)], None),
        ([100], [], None),
    ],
)
def test_an_unfinished_segment_is_heard_again(tokens, spans, resume):
    assert spans_of(tokens, 100) == (spans, resume)


@pytest.mark.parametrize(
    "form", [("wav", "pcm_u8", 8000, "mono"), ("webm", "libopus", 48000, "5.1")]
)
def test_files_are_heard(form):
    assert words(heard(encoded(spoken(QUESTION), *form))) == words(QUESTION)


def test_a_long_recording_is_whole_and_streamed():
    sound = spoken(STORY)
    assert sound.waveform.size > 35 * sound.sample_rate
    first, last = outputs(listener(), input=sound)
    assert (first.finish_reason, last.finish_reason) == (None, "stop")
    said, got = words(STORY), words(first.text + last.text)
    seam = len(words(first.text))
    assert " ".join(got[seam - 3 : seam + 3]) in " ".join(said)
    assert difflib.SequenceMatcher(None, said, got).ratio() > 0.96


def test_windows_hold_each_sample_once_and_end_in_pauses():
    sound = np.random.default_rng(0).normal(size=10000).astype(np.float32)
    sound[2200:2240] = sound[5000:5040] = sound[7500:7540] = 0
    parts, lasts = zip(*windows(np.array_split(sound, 7), 3000, 100), strict=True)
    np.testing.assert_array_equal(np.concatenate(parts), sound)
    assert lasts == (False, False, False, True)
    assert not any(part[-10:].any() for part in parts[:-1])


@pytest.mark.parametrize(("level", "seconds"), [(0, 70), (1e-3, 3), (1e-2, 3)])
def test_silence_and_hiss_give_no_text(level, seconds):
    sound = np.random.default_rng(0).normal(0, level, 16000 * seconds)
    assert outputs(listener(), input=(sound, 16000)) == [
        Text(sample=0, text="", finish_reason="stop")
    ]


def test_one_quiet_word_is_heard_for_each_sample():
    chunks = outputs(listener(), input=(spoken("Yes.").waveform / 100, 22050), n=2)
    assert [(chunk.sample, words(chunk.text)) for chunk in chunks] == [(0, ["yes"]), (1, ["yes"])]


def test_it_computes_in_its_turn_and_stops_within_a_step():
    stage = build(TranscribeStage, WHISPER, cores := Watched(), language="en")
    model, steps, encodings = stage._whisper.model, [], []
    model.model.decoder.register_forward_hook(lambda *_: steps.append(cores.held))
    model.model.encoder.register_forward_hook(lambda *_: encodings.append(cores.held))

    def emit(chunk):
        assert not cores.held
        if len(steps) >= 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage.run(Request(seed=0, input=spoken(QUESTION)), emit)
    assert (encodings, steps, cores.held) == ([True], [True] * 3, False)
    assert outputs(stage, input=spoken(QUESTION))[0].text == QUESTION
    assert "attention" in str(explain(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": None}, "--input"),
        ({"input": b"noise"}, "not a sound file"),
        ({"options": {"language": "klingon"}}, "Unknown language"),
        ({"options": {"task": "translat"}}, "Did you mean 'translate'"),
        ({"options": {"temperature": 1}}, "temperature"),
        ({"options": {"timestamps": "word"}}, "true or false"),
        ({"options": {"transcript_temperature": 2}}, "from 0 to 1"),
        ({"options": {"transcript_temperature": 1}, "n": 2}, "one sample"),
        ({"prompt": "word " * 300}, "223 tokens"),
    ],
)
def test_the_check_refuses(change, message):
    with pytest.raises(InputError, match=message):
        listener().check(Request(seed=0, **{"input": spoken(QUESTION), **change}))


def test_a_prompt_is_only_text():
    prompt = (
        listener()._whisper.decoding_options(None, None, "<|endoftext|> <|de|> <|0.00|>").prompt
    )
    assert max(prompt[1:]) < 50257


def test_pickled_weights_need_leave_and_the_dtype_is_read_back(stock, tmp_path):
    model, processor = stock
    with pytest.raises(InputError, match="not a Whisper model"):
        build(TranscribeStage, tmp_path)
    for part in (model.config, model.generation_config, processor):
        part.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="--allow-pickle"):
        build(TranscribeStage, tmp_path)
    stage = build(TranscribeStage, tmp_path, settings=Settings(allow_pickle=True, dtype="bfloat16"))
    assert stage.effective()["dtype"] == "bfloat16"
    assert listener().effective()["dtype"] == "float32"
