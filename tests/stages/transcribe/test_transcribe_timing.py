"""Transcripts of files with gaps and damage, fine-tuned generation configs, and cut windows."""

import difflib
import json
from pathlib import Path

import pytest
import soxr
from huggingface_hub import snapshot_download
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperProcessor

from omni_core.api import InputError, Notice, Segment, Text
from omni_core.media.audio_writer import encode_audio, write_audio
from omni_core.stages.transcribe.stage import TranscribeStage
from support.ffmpeg import ffmpeg
from support.server import serving
from support.speech import WHISPER, build, chunks_of, listener, outputs, spoken, words

QUESTION = "What is the capital of France?"
STORY = (
    "The old farmer walked down to the river before the sun came up. His dog ran ahead of him and "
    "barked at the birds. The water was cold and the stones were covered with green moss."
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    write_audio(spoken(QUESTION), folder / "question.wav")
    write_audio(spoken(STORY), folder / "story.wav")
    return folder


@pytest.fixture(scope="module")
def damaged(folder):
    data = ffmpeg("-i story.wav -c:a aac -cluster_time_limit 200 -f matroska -", folder)
    quarter = len(data) // 4
    return data[: 3 * quarter // 2] + bytes(quarter) + data[5 * quarter // 2 :]


@pytest.fixture(scope="module")
def cramped_whisper(tmp_path_factory):
    """whisper-tiny with room for 8 tokens, which is less than any segment takes.

    Its windows are 6 seconds long, which makes its encoder several times cheaper.
    """
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = WhisperProcessor.from_pretrained(WHISPER)
    processor.feature_extractor = WhisperFeatureExtractor(chunk_length=6)
    model.config.max_source_positions, model.config.max_target_positions = 300, 8
    for part, length in ((model.model.encoder, 300), (model.model.decoder, 8)):
        positions = part.embed_positions.weight
        positions.data = positions.data[:length].clone()
    folder = tmp_path_factory.mktemp("cramped")
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def fine_tuned(source, folder, **changes):
    """The same checkpoint, with another generation config."""
    folder.mkdir()
    for file in source.iterdir():
        if file.name == "generation_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes))
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.mark.parametrize(
    ("inputs", "starts"),
    [
        ("-stream_loop 1 -i question.wav -af \"asetpts='PTS+gte(N,{n})*(40*SR-{n})'\"", [0, 40]),
        ("-stream_loop 1 -i question.wav -af \"asetpts='PTS+gte(N,{n})*(12*SR-{n})'\"", [0, 12]),
        ("-f lavfi -i color=s=16x16:d=8 -itsoffset 5 -i question.wav", [5]),
        ("-itsoffset 5 -i question.wav", [5]),
    ],
)
def test_cues_follow_the_timestamps(inputs, starts, folder):
    ffmpeg(f"{inputs.format(n=spoken(QUESTION).waveform.size)} -c:a pcm_s16le timed.mkv", folder)
    cues = chunks_of(listener(), Segment, input=folder / "timed.mkv")
    assert [cue.start for cue in cues] == pytest.approx(starts, abs=0.25)
    assert [words(cue.text) for cue in cues] == [words(QUESTION)] * len(starts)


def test_a_damaged_recording_is_refused_unless_what_remains_is_asked_for(damaged):
    with pytest.raises(InputError, match=r"from [34]\.\d s to [67]\.\d s.*skip_damaged=true"):
        outputs(listener(), input=damaged)
    text, notice, _ = chunks_of(
        listener(), Notice | Text, input=damaged, options={"skip_damaged": True}
    )
    assert notice.code == "damaged_audio"
    assert (words(text.text)[:3], words(text.text)[-2:]) == (words(STORY)[:3], words(STORY)[-2:])


def test_a_list_of_end_tokens_stops_it(tmp_path):
    source = Path(snapshot_download(WHISPER, allow_patterns=["*.json", "model.safetensors"]))
    model = fine_tuned(source, tmp_path / "model", eos_token_id=[50257])
    stage = build(TranscribeStage, model, language="en")
    text, end = outputs(stage, input=spoken(QUESTION))
    assert (text.text, end.finish_reason) == (QUESTION, "stop")
    assert len(text.tokens) < 10


def prefixes_of(stage, **request):
    """The tokens from which each search of a request starts."""
    model, fed = stage._engine.model, []
    decode = type(model).decode

    def record(pieces, audio, replay=True):
        fed.extend(list(piece.tokens) for piece in pieces if len(piece.tokens) > 1)
        return decode(model, pieces, audio, replay)

    model.decode = record
    outputs(stage, **request)
    return fed


def test_a_model_may_take_no_language_and_name_heads_that_it_lacks(cramped_whisper, tmp_path):
    changes = {"lang_to_id": None, "alignment_heads": [[7, 0]]}
    stage = build(TranscribeStage, fine_tuned(cramped_whisper, tmp_path / "model", **changes))
    assert prefixes_of(stage, input=spoken(QUESTION))[0] == [50258, 50363]
    [segment] = chunks_of(stage, Segment, input=spoken("Good morning."))
    assert segment.language == "english"
    assert segment.start < segment.words[1].start < segment.end


@pytest.mark.parametrize(
    "changes",
    [
        {"language": "<|ja|>"},
        {"language": "french", "task": "translate"},
        {"forced_decoder_ids": [[1, 50266], [2, 50359]]},
    ],
)
def test_the_generation_config_chooses_the_language_and_the_task(
    changes, cramped_whisper, tmp_path
):
    model = fine_tuned(cramped_whisper, tmp_path / "model", **changes)
    samples = soxr.resample(spoken("Good morning, my friend.").waveform[0], 22050, 16000)
    stock = WhisperForConditionalGeneration.from_pretrained(model)
    extract = WhisperFeatureExtractor.from_pretrained(model)
    features = extract(samples, sampling_rate=16000, return_tensors="pt")
    made = stock.generate(features.input_features, max_new_tokens=1, return_dict_in_generate=True)
    stage = build(TranscribeStage, model)
    for options, expected in (
        ({}, made.sequences[0, :4].tolist()),
        ({"language": "auto", "task": "transcribe"}, [50258, 50259, 50359, 50363]),
    ):
        assert prefixes_of(stage, input=(samples, 16000), options=options)[0] == expected


def test_a_window_that_runs_out_of_tokens_is_transcribed_in_parts(monkeypatch):
    monkeypatch.setattr(listener()._engine.model, "text_positions", 30)
    *texts, end = chunks_of(listener(), Notice | Text, input=spoken(STORY))
    assert len(texts) > 1
    found = words("".join(text.text for text in texts))
    assert difflib.SequenceMatcher(None, found, words(STORY)).ratio() > 0.95
    assert end.finish_reason == "stop"


def test_an_http_client_is_told_of_a_cut_and_of_damage(damaged, cramped_whisper):
    with serving(cramped_whisper) as server:

        def post(file, **fields):
            return server.http.post("/v1/audio/transcriptions", files={"file": file}, data=fields)

        question = encode_audio(spoken(QUESTION), "wav")
        assert [notice["code"] for notice in post(question).json()["notices"]] == ["transcript_cut"]
        assert post(question, response_format="srt").headers["X-Omni-Notices"] == "transcript_cut"
        *_, done, _ = post(question, stream="true").text.strip().split("\n\n")
        assert json.loads(done.removeprefix("data: "))["notices"][0]["code"] == "transcript_cut"
        refused = post(damaged)
        assert refused.status_code == 400
        assert "`skip_damaged=true`" in refused.json()["error"]["message"]
        remains = post(damaged, skip_damaged="true", response_format="text")
        assert "damaged_audio" in remains.headers["X-Omni-Notices"]
