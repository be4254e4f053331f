"""Whisper on our operators, against transformers' own, with the real whisper-tiny."""

import difflib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import soxr
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from omni_core.api import InputError, OmniError, Progress, Request, Segment, Text
from omni_core.config.quantization import Quantization, Scheme
from omni_core.config.settings import Settings
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.integrations.explain import kernel_calls
from omni_core.stages.transcribe.spectrogram import LogMel
from omni_core.stages.transcribe.stage import TranscribeStage
from support.speech import (
    WHISPER,
    Watched,
    build,
    chunks_of,
    encoded,
    heard,
    listener,
    outputs,
    spoken,
    words,
)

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


@cache
def samples_of(text):
    """Its sound at 16 kHz, without the silence at its ends, which omni would cut."""
    return np.trim_zeros(soxr.resample(spoken(text).waveform[0], 22050, 16000))


def tokens_of(stage, **request):
    return [token for text in outputs(stage, **request) for token in text.tokens]


@pytest.fixture
def steps(monkeypatch):
    """The pieces and the audio blocks of each step that the shared stage runs."""
    model, seen = listener()._engine.model, []
    decode = model.decode

    def record(pieces, audio, **keywords):
        seen.append((pieces, audio))
        return decode(pieces, audio, **keywords)

    monkeypatch.setattr(model, "decode", record)
    return seen


@pytest.mark.parametrize(
    ("options", "prompt"),
    [({}, None), ({}, "paris, lyon and nice"), ({"language": "German", "task": "translate"}, None)],
)
def test_the_tokens_are_those_of_stock_generate(stock, options, prompt):
    model, processor = stock
    samples = samples_of(QUESTION)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt") if prompt else None
    expected = model.generate(features, prompt_ids=prompt_ids, **options)[0].tolist()
    text, end = outputs(listener(), input=(samples, 16000), prompt=prompt, options=options)
    assert list(text.tokens) == expected
    assert text.text == processor.decode(expected, skip_special_tokens=True).strip()
    assert end.finish_reason == "stop"


@pytest.mark.parametrize("length", [512, 40_000, 479_744, 480_000])
def test_the_spectrogram_is_the_feature_extractors(stock, length):
    extract = stock[1].feature_extractor
    samples = samples_of(STORY)[8000:][:length]
    expected = extract(samples, sampling_rate=16000, return_tensors="pt").input_features[0].T
    torch.testing.assert_close(LogMel(extract)(samples), expected, atol=1e-5, rtol=0)


@torch.no_grad()
def test_the_logits_are_the_stock_models_in_a_prefill_and_in_replayed_steps(stock):
    model, processor = stock
    features = processor(samples_of(QUESTION), sampling_rate=16000, return_tensors="pt")
    tokens = [50258, 50259, 50359, 50363, 708, 307, 264]
    expected = model(features.input_features, decoder_input_ids=torch.tensor([tokens])).logits[0]
    ours = listener()._engine.model
    before = kernel_calls(ours.model)
    ours.encode(features.input_features[0].T, slot=1)
    audio = [ours.blocks_of(1)]
    found = [ours.decode([SequenceChunk(tokens[:4], 0, [3], True)], audio)[0].clone()]
    for position in range(4, len(tokens)):
        piece = SequenceChunk([tokens[position]], position, [3], True)
        found.append(ours.decode([piece], audio)[0].clone())
    torch.testing.assert_close(torch.stack(found), expected[3:], atol=2e-3, rtol=0)
    calls = kernel_calls(ours.model) - before
    assert calls["replayed"] >= 2
    assert calls["cpu.attention"] == 4
    assert calls["cpu.paged_attention"] == 2 * 4 * len(found)
    assert "reference" not in calls
    assert ours.model.proj_out.weight.dtype == torch.float16, "that holds its values exactly"


@torch.no_grad()
def test_a_beam_search_finds_a_likelier_text_with_the_stock_models_scores(stock):
    model, processor = stock
    noise = np.random.default_rng(0).normal(0, 0.1, 9 * 16000).astype(np.float32)
    samples = samples_of(STORY)[: len(noise)] + noise
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    encoded_audio = model.model.encoder(features)
    scores = []
    for beam_size in (1, 5):
        options = {"language": "en", "beam_size": beam_size, "vad": False}
        segments = chunks_of(listener(), Segment, input=(samples, 16000), options=options)
        tokens = [token for segment in segments for token in segment.tokens]
        assert len(tokens) > 16, "its beams must branch in more than one block"
        fed = torch.tensor([[50258, 50259, 50359, 50363, *tokens[:-1]]])
        logits = model(encoder_outputs=encoded_audio, decoder_input_ids=fed).logits[0, 3:]
        logits[:, model.generation_config.suppress_tokens] = logits[:, 50258:] = -torch.inf
        logits[0, model.generation_config.begin_suppress_tokens] = -torch.inf
        expected = float(logits.log_softmax(1)[range(len(tokens)), tokens].mean())
        total = sum(segment.avg_logprob * len(segment.tokens) for segment in segments)
        assert total / len(tokens) == pytest.approx(expected, abs=1e-3)
        scores.append(expected)
    assert scores[1] > scores[0]


def test_int8_hears_the_same_on_its_own_kernel():
    stage = build(
        TranscribeStage, WHISPER, settings=Settings(quantization=Quantization(main=Scheme("int8")))
    )
    assert [text.text for text in outputs(stage, input=spoken(QUESTION))] == [QUESTION, ""]
    calls = kernel_calls(stage.components["model"])
    assert calls["cpu.int8_gemm"] > calls["replayed"] > 0
    assert "cpu.linear" not in calls, "the head is quantized too"
    assert "reference" not in calls
    assert stage._engine.model.audio_cache_dtype == torch.float16


@pytest.mark.parametrize(
    "form", [("wav", "pcm_u8", 8000, "mono"), ("webm", "libopus", 48000, "5.1")]
)
def test_files_are_heard(form):
    assert words(heard(encoded(spoken(QUESTION), *form))) == words(QUESTION)


def test_windows_and_requests_share_steps_and_each_gets_what_it_would_alone(steps):
    requests = [
        {"input": spoken(STORY)},
        {"input": spoken(QUESTION), "options": {"beam_size": 3}},
    ]
    alone = [chunks_of(listener(), Segment | Text | Progress, **request) for request in requests]

    def most_windows():
        decode_steps = (audio for pieces, audio in steps if pieces[0].position)
        return max(len({blocks[0] for blocks in audio}) for audio in decode_steps)

    assert most_windows() == 2
    with ThreadPoolExecutor(2) as threads:
        kinds = Segment | Text | Progress
        assert (
            list(threads.map(lambda each: chunks_of(listener(), kinds, **each), requests)) == alone
        )
    assert most_windows() == 3

    first, second, end = (chunk for chunk in alone[0] if isinstance(chunk, Text))
    said, got = words(STORY), words(first.text + second.text)
    seam = len(words(first.text))
    assert " ".join(got[seam - 3 : seam + 3]) in " ".join(said)
    assert difflib.SequenceMatcher(None, said, got).ratio() > 0.96
    assert (second.finish_reason, end.finish_reason) == (None, "stop")
    start, middle, *_, last = (chunk for chunk in alone[0] if isinstance(chunk, Progress))
    assert 0 == start.step < middle.step < last.step == last.total
    assert (last.unit, last.total) == (
        "second",
        pytest.approx(len(samples_of(STORY)) / 16000, abs=2),
    )


def test_one_quiet_word_is_heard_for_each_sample():
    chunks = outputs(listener(), input=(spoken("Yes.").waveform / 100, 22050), n=2)
    texts = [(chunk.sample, words(chunk.text)) for chunk in chunks if chunk.text]
    assert texts == [(0, ["yes"]), (1, ["yes"])]


def test_it_computes_in_its_turn_and_drops_a_cancelled_request():
    stage = build(TranscribeStage, WHISPER, cores := Watched(), language="en")
    model, turns = stage._engine.model, []
    decode = model.decode
    model.decode = lambda *args, **keywords: (turns.append(cores.held), decode(*args, **keywords))[
        1
    ]

    def emit(chunk):
        if turns:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage.run(Request(seed=0, input=spoken(STORY)), emit)
    assert outputs(stage, input=spoken(QUESTION))[0].text == QUESTION
    assert all(turns)
    assert len(turns) < 60, "the story alone takes over 100 steps"
    stage.close()


def test_a_failed_step_ends_its_requests_and_only_a_run_of_them_fails_the_stage(monkeypatch):
    stage = listener()
    request = {"input": spoken(QUESTION)}
    with monkeypatch.context() as patch:
        patch.setattr(stage._engine.model, "encode", lambda *_: 1 / 0)
        for _ in range(3):
            assert stage.failure() is None
            with pytest.raises(ZeroDivisionError):
                outputs(stage, **request)
        assert "division by zero" in stage.failure()
    with monkeypatch.context() as patch:
        patch.setattr(stage._engine, "_suppression", torch.tensor(torch.nan))
        with pytest.raises(OmniError, match="NaN"):
            outputs(stage, **request)
    assert heard(spoken(QUESTION)) == QUESTION
    assert stage.failure() is None


def test_a_temperature_follows_the_seed():
    request = {"input": spoken("Brillig, slithy toves."), "options": {"transcript_temperature": 1}}
    first, again, *others = (tokens_of(listener(), seed=seed, **request) for seed in (0, 0, 1, 2))
    assert first == again
    assert others != [first, first]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": None}, "--input"),
        ({"input": b"noise"}, "not a sound file"),
        ({"options": {"language": "klingon"}}, "Unknown language"),
        ({"options": {"task": "translat"}}, "Did you mean 'translate'"),
        ({"options": {"temperature": 1}}, "temperature"),
        ({"options": {"timestamps": "word"}}, "true or false"),
        ({"options": {"beam_size": 11}}, "from 1 to 10"),
        ({"options": {"beam_size": 2, "transcript_temperature": 0.5}}, "no temperature"),
        ({"options": {"transcript_temperature": 2}}, "from 0 to 1"),
        ({"options": {"transcript_temperature": 1}, "n": 2}, "one sample"),
        ({"prompt": "word " * 300}, "223 tokens"),
    ],
)
def test_the_check_refuses(change, message):
    with pytest.raises(InputError, match=message):
        listener().check(Request(seed=0, **{"input": spoken(QUESTION), **change}))


def test_a_prompt_is_only_text():
    prompt = listener()._vocabulary.conditions(None, None, "<|endoftext|> <|de|> <|0.00|>").prompt
    assert max(prompt[1:]) < 50257


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (' "Well," he didn\'t say - 3.5%.', [' "Well,"', " he", " didn't", " say", " - 3.5%."]),
        (" ¿Qué tal? « Ça va ! »", [" ¿Qué", " tal?", " « Ça", " va ! »"]),
        ("我喜欢鱻。OK", ["我", "喜欢", "鱻。", "OK"]),
    ],
)
def test_words_keep_their_marks_and_whole_characters(stock, text, expected):
    tokens = stock[1].tokenizer.encode(text, add_special_tokens=False)
    assert [word.text for word in listener()._vocabulary.words(tokens)] == expected


def test_pickled_weights_need_leave_and_weights_that_float16_would_round_stay(stock, tmp_path):
    model, processor = stock
    with pytest.raises(InputError, match="not a Whisper model"):
        build(TranscribeStage, tmp_path)
    for part in (model.config, model.generation_config, processor):
        part.save_pretrained(tmp_path)
    weights = model.state_dict()
    weights["model.decoder.layers.0.self_attn.k_proj.weight"] = torch.full((384, 384), 1 / 3000)
    torch.save(weights, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="--allow-pickle"):
        build(TranscribeStage, tmp_path)
    settings = Settings(allow_pickle=True)
    layers = (
        build(TranscribeStage, tmp_path, settings=settings).components["model"].model.decoder.layers
    )
    dtypes = [layer.self_attn.q_proj.weight.dtype for layer in layers[:2]]
    assert dtypes == [torch.float32, torch.float16]
    stage = build(TranscribeStage, tmp_path, settings=replace(settings, dtype="bfloat16"))
    assert stage.effective()["dtype"] == "bfloat16"
    assert listener().effective()["dtype"] == "float32"
