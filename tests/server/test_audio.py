"""Speech, voices and transcription, through the SDK."""

import base64
import io
import json
import wave

import av
import numpy as np
import openai
import pytest
import soundfile
import soxr
from openai.types.audio import TranscriptionVerbose

from omni_core.api import Audio
from omni_core.media.audio import read_audio
from omni_core.stages.speech.voices import DEFAULT_VOICE, VoiceCatalog
from support import cloning
from support.runtime import eventually
from support.server import serving
from support.speech import VOICES, encoded, spoken, words

QUESTION = "What is the capital of France?"
SECOND = "The weather is very nice today."
TEXT = f"{QUESTION} {SECOND}"
OTHER_VOICE = "en_US-john-medium"
RATE = 24000


@pytest.fixture(scope="module")
def server():
    VoiceCatalog(VOICES).files(OTHER_VOICE)
    with serving("voice-chat", "--max-audio-seconds", 60) as server:
        yield server


@pytest.fixture(scope="module")
def cloner(tmp_path_factory):
    """Its stage is a stand-in."""
    (file := tmp_path_factory.mktemp("cloner") / "cloner.yaml").write_text(
        "stages: [{stage_id: 0, kind: clones}]"
    )
    flags = ["--deploy", file, "--max-audio-seconds", 5]
    with serving(*flags, entry_points=cloning.ENTRY_POINTS) as server:
        yield server


def say(server, text=TEXT, voice="alloy", response_format="wav", **extra):
    return server.client.audio.speech.create(
        model=server.model,
        input=text,
        voice=voice,
        response_format=response_format,
        extra_body={"seed": 0, **extra},
    )


def hear(server, file=None, route="transcriptions", **fields):
    file = encoded(spoken(QUESTION)) if file is None else file
    return getattr(server.client.audio, route).create(model=server.model, file=file, **fields)


def samples(data):
    return np.concatenate(list(read_audio(data, RATE)))


def silence(seconds):
    return Audio(sample=0, waveform=np.zeros((1, seconds * 8000), np.float32), sample_rate=8000)


def data_uri(data):
    return f"data:audio/wav;base64,{base64.b64encode(data).decode()}"


def refused(call, *arguments, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        call(*arguments, **fields)
    return caught.value


@pytest.mark.parametrize(
    ("format", "media_type", "codec"),
    [
        (openai.omit, "audio/mpeg", "mp3"),
        ("opus", "audio/ogg", "opus"),
        ("aac", "audio/aac", "aac"),
        ("flac", "audio/flac", "flac"),
        ("wav", "audio/wav", "pcm_s16le"),
        ("pcm", "audio/pcm", None),
    ],
)
def test_every_format_holds_the_same_speech(server, format, media_type, codec):
    reply = say(server, response_format=format)
    assert reply.response.headers["content-type"] == media_type
    if codec:
        with av.open(io.BytesIO(reply.content)) as file:
            assert file.streams.audio[0].codec.canonical_name == codec
    found = samples(reply.content) if codec else np.frombuffer(reply.content, "<i2") / 32767
    expected = soxr.resample(spoken(TEXT).waveform[0], 22050, RATE)
    padding = 0.1 * RATE if codec in ("mp3", "aac") else 2
    assert -2 <= len(found) - len(expected) <= padding
    found = np.pad(found, (0, 2))
    best = np.correlate(found, expected, "valid").max()
    assert best / np.linalg.norm(found) / np.linalg.norm(expected) > 0.9


def test_a_streamed_wav_has_one_header_and_every_sample(server):
    data = say(server).content
    assert data.count(b"RIFF") == 1
    found = np.frombuffer(data[44:], "<i2") / 32767
    np.testing.assert_allclose(found, spoken(TEXT).waveform[0], atol=2e-3)


def test_standard_readers_get_every_sample_of_a_wav_or_a_flac(server):
    wav, flac = (say(server, QUESTION, response_format=name).content for name in ("wav", "flac"))
    assert wav[4:8] == wav[40:44] == b"\xff" * 4
    with wave.open(io.BytesIO(wav)) as file:
        expected = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert soundfile.info(io.BytesIO(flac)).frames == len(expected) > 22050
    for data in (wav, flac):
        np.testing.assert_array_equal(soundfile.read(io.BytesIO(data), dtype="int16")[0], expected)


def test_events_carry_the_same_bytes(server):
    reply = say(server, response_format="opus", stream_format="sse")
    assert reply.response.headers["content-type"].startswith("text/event-stream")
    *lines, end = (line.removeprefix("data: ") for line in reply.text.split("\n\n") if line)
    *deltas, done = map(json.loads, lines)
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    assert (done, end) == ({"type": "speech.audio.done"}, "[DONE]")
    data = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert data == say(server, response_format="opus").content


def test_speed_seed_voice_and_language(server):
    usual = say(server, "Good morning.").content
    assert len(say(server, "Good morning.", speed=0.5).content) > 1.4 * len(usual)
    assert say(server, "Good morning.", OTHER_VOICE).content != usual
    for language in ("en", "en-US", "English", "Auto"):
        same = say(server, "Good morning.", {"id": DEFAULT_VOICE}, language=language, speed=1)
        assert same.content == usual
    unseeded = say(server, "Good morning.", seed=None)
    seed = int(unseeded.response.headers["x-seed"])
    assert say(server, "Good morning.", seed=seed).content == unseeded.content != usual


def test_voices_are_those_on_disk(server):
    listed = server.http.get("/v1/audio/voices").json()
    assert {DEFAULT_VOICE, OTHER_VOICE} <= set(listed.pop("voices"))
    assert listed == {"default": DEFAULT_VOICE, "uploaded_voices": []}
    error = refused(say, server, voice="en_US-nobody-high")
    assert (error.code, error.param) == ("voice_not_found", "voice")
    assert OTHER_VOICE in error.message


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"text": " \n"}, "input", "blank"),
        ({"text": "a" * 4097}, "input", "4096"),
        ({"speed": 5}, "speed", "4"),
        ({"response_format": "ogg"}, "response_format", "opus"),
        ({"language": "de"}, "language", "speaks en_US"),
        ({"ref_audio": "data:,"}, "ref_audio", "cannot clone"),
        ({"ref_text": "Hello."}, "ref_text", "cannot clone"),
        ({"instructions": "Whisper it."}, "instructions", "cannot follow"),
        ({"task_type": "Base"}, None, "task_type"),
    ],
)
def test_speech_refuses_by_name(server, fields, param, message):
    error = refused(say, server, **fields)
    assert error.param == param
    assert message in error.message


def test_a_stage_that_clones_gets_bytes_and_is_heard_before_it_ends(cloner, tmp_path):
    reference = encoded(spoken(QUESTION), rate=RATE)
    asked = {"ref_text": QUESTION, "instructions": "Slowly.", "language": "de", "pitch": 2}
    with cloner.client.audio.speech.with_streaming_response.create(
        model=cloner.model,
        input=str(tmp_path),
        voice="anna",
        response_format="pcm",
        extra_body={"ref_audio": data_uri(reference), **asked},
    ) as reply:
        pieces = reply.iter_bytes()
        first = next(pieces)
        assert not (tmp_path / "ended").exists()
        (tmp_path / "go").touch()
        found = np.frombuffer(first + b"".join(pieces), "<i2") / 32767
    np.testing.assert_allclose(found, np.tile(samples(reference), 2), atol=1e-4)
    assert json.loads((tmp_path / "options").read_text()) == {"voice": "anna", **asked}


def test_a_listener_who_leaves_stops_the_speech(cloner, tmp_path):
    body = {"input": str(tmp_path), "ref_audio": data_uri(encoded(silence(1)))}
    with cloner.http.stream("POST", "/v1/audio/speech", json=body) as reply:
        assert reply.status_code == 200
    eventually((tmp_path / "ended").exists)


def test_a_reference_is_checked_before_the_stage_sees_it(cloner, tmp_path):
    (local := tmp_path / "local.wav").write_bytes(encoded(silence(1)))
    for source, message in (
        (str(local), "data URI"),
        (f"{cloner.url}/health", "--allow-media-host"),
        (data_uri(b"noise"), "not a sound file"),
        (data_uri(encoded(silence(6))), "--max-audio-seconds"),
    ):
        error = refused(say, cloner, str(tmp_path), ref_audio=source)
        assert error.param == "ref_audio"
        assert message in error.message
    assert refused(say, cloner, speed=2).param == "speed"
    assert refused(hear, cloner).code == "unsupported_route"


def test_a_diffusion_model_makes_sound(checkpoint):
    with serving(checkpoint("stable_audio"), "--max-steps", 5) as server:
        data = say(server, "a cat", speed=1, num_inference_steps=2).content
        assert samples(data).any()
        assert data != say(server, "a cat", num_inference_steps=3).content
        assert refused(say, server, num_inference_steps=6).code == "limit_exceeded"
        assert refused(say, server, audio_end_in_s=4000).code == "limit_exceeded"
        assert refused(say, server, ref_audio="data:,").param == "ref_audio"
        assert refused(say, server, voice="anna").param == "voice"
        assert "speed" in refused(say, server, speed=2).message
        assert server.http.get("/v1/audio/voices").json()["voices"] == ["default"]


def test_what_it_says_it_hears(server):
    reply = hear(server, say(server, response_format="mp3").content)
    assert words(reply.text) == words(TEXT)
    assert reply.usage.type == "duration"
    assert reply.usage.seconds == pytest.approx(spoken(TEXT).waveform.size / 22050, abs=0.1)


def test_prompt_language_and_temperature_reach_whisper(server):
    plain = hear(server, response_format="text", temperature=0, chunking_strategy="auto")
    assert plain == f"{QUESTION}\n"
    assert hear(server, prompt="all in lower case, like paris and london").text != QUESTION
    german = hear(server, language="de", response_format="verbose_json")
    assert german.language == "german"
    assert hear(server, temperature=1e-320).text == QUESTION
    drawn = [hear(server, temperature=1, extra_body={"seed": s}).text for s in (0, 1, 2, 3, 0)]
    assert drawn[0] == drawn[-1]
    assert len(set(drawn)) > 1


def test_a_translation_is_whispers_translate_task(server):
    french = {"language": "fr"}
    reply = hear(server, route="translations", response_format="verbose_json", extra_body=french)
    assert (reply.language, words(reply.text)) == ("english", words(QUESTION))
    assert words(hear(server, response_format="verbose_json", **french).text) != words(QUESTION)


def far_apart(hiss=0.0):
    """A file of two sentences, its length, and when the second starts."""
    first, second = (spoken(text).waveform[0] for text in (QUESTION, SECOND))
    sound = np.concatenate([np.pad(first, (0, 30 * 22050 - len(first))), second])[None]
    sound += hiss * np.random.default_rng(0).standard_normal(sound.shape, np.float32)
    return encoded(Audio(sample=0, waveform=sound, sample_rate=22050)), sound.size / 22050, 30


def test_segments_and_words_have_true_times_and_scores(server):
    file, length, later = far_apart()
    both = ["word", "segment"]
    reply = hear(server, file, response_format="verbose_json", timestamp_granularities=both)
    TranscriptionVerbose.model_validate(reply.to_dict(), strict=True)  # The client itself is lax.
    assert (reply.language, words(reply.text)) == ("english", words(TEXT))
    assert reply.duration == reply.usage.seconds == pytest.approx(length, abs=1e-3)
    first, second = reply.segments
    assert (second.id, words(second.text), second.temperature) == (1, words(SECOND), 0)
    assert -1 < second.avg_logprob < 0 <= second.no_speech_prob < 0.5 < second.compression_ratio
    assert len(second.tokens) >= len(words(SECOND))
    truth = [0, spoken(QUESTION).waveform.size / 22050, later, length]
    assert [first.start, first.end, second.start, second.end] == pytest.approx(truth, abs=0.6)
    assert [word.word for word in reply.words] == reply.text.split()
    assert (reply.words[0].start, reply.words[-1].end) == (first.start, second.end)
    for format in ("srt", "vtt"):
        text = hear(server, file, response_format=format)
        with av.open(io.BytesIO(text.encode())) as cues:
            found = [(cue.pts, bytes(cue).decode()) for cue in cues.demux() if cue.size]
        assert found == [
            (round(segment.start * 1000), segment.text.strip()) for segment in reply.segments
        ]


def test_words_can_come_alone_and_beam_size_and_vad_are_fields(server):
    fields = {"extra_body": {"timestamp_granularities": "word", "beam_size": 2, "vad": False}}
    reply = hear(server, response_format="verbose_json", **fields)
    assert ([word.word for word in reply.words], reply.segments) == (QUESTION.split(), None)


def test_a_transcript_streams_a_window_at_a_time(server):
    # Without the voice detector, the hiss is not left out, and fills the first window.
    *deltas, done = hear(server, far_apart(hiss=1e-3)[0], stream=True, extra_body={"vad": False})
    assert [delta.type for delta in deltas] == ["transcript.text.delta"] * 2
    assert (done.type, done.text) == ("transcript.text.done", "".join(d.delta for d in deltas))
    assert words(done.text) == words(TEXT)


def test_silence_has_no_segments(server):
    reply = hear(server, encoded(silence(1)), response_format="verbose_json")
    assert (reply.text, reply.segments, reply.language) == ("", [], "unknown")


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"file": b""}, "file", "empty"),
        ({"file": b"#EXTM3U\nsound.wav\n"}, "file", "not a sound file"),
        ({"file": encoded(silence(1))[:9000]}, "file", "truncated"),
        ({"file": encoded(silence(61))}, "file", "--max-audio-seconds"),
        ({"language": "klingon"}, None, "language"),
        ({"prompt": "word " * 300}, None, "223 tokens"),
        ({"temperature": 1.5}, "temperature", "1"),
        ({"response_format": "diarized_json"}, "response_format", "speakers"),
        ({"response_format": "srt", "stream": True}, "stream", "srt"),
        ({"extra_body": {"beam_size": 11}}, "beam_size", "10"),
        ({"timestamp_granularities": ["segment"]}, "timestamp_granularities", "verbose_json"),
        ({"extra_body": {"timestamp_granularities": "word"}}, "timestamp_granularities", "verbose"),
        ({"include": ["logprobs"]}, "include", "not available"),
        ({"known_speaker_names": ["Anna"]}, "known_speaker_names", "not available"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy", "not available"),
    ],
)
def test_transcription_refuses_by_name(server, fields, param, message):
    error = refused(hear, server, **fields)
    assert error.param == param
    assert message in error.message


def test_a_file_must_be_an_upload(server, tmp_path):
    (local := tmp_path / "local.wav").write_bytes(encoded(silence(1)))
    for body in ({"data": {"file": str(local)}}, {"json": {"file": str(local)}}, {}):
        reply = server.http.post("/v1/audio/transcriptions", **body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "file")
    route = server.http.get("/openapi.json").json()["paths"]["/v1/audio/transcriptions"]
    assert list(route["post"]["requestBody"]["content"]) == ["multipart/form-data"]
