"""Videos and sounds that a client sends, through the server's app in this process."""

import base64
import io
import wave

import numpy as np
import pytest

from omni_core import Omni
from omni_core.media import clips
from omni_core.media.audio_writer import encode_audio
from omni_core.media.video import write_video
from omni_core.server.jobs.runner import JobRunner
from support.families import http, png, read_mp4, uri
from support.runtime import eventually
from support.video_and_sound import SHORT, mp4, saved, tone
from sweep.case import PROMPT, picture


@pytest.fixture(scope="module")
def vace(tmp_path_factory):
    with Omni(saved("WanVACEPipeline", tmp_path_factory.getbasetemp())) as omni:
        yield omni


def data_uri(content):
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def test_a_job_keeps_its_videos_and_pictures_through_a_restart(vace, tmp_path, monkeypatch):
    source, mask = mp4(tmp_path / "in.mp4"), mp4(tmp_path / "mask.mp4", seed=1)
    people = [picture(1), picture(2)]
    files = [("input_reference", source.read_bytes()), ("mask", mask.read_bytes())]
    files += [("reference_images", png(person)) for person in people]
    fields = {"prompt": PROMPT, "seed": 3, **SHORT}
    with monkeypatch.context() as patch:
        patch.setattr(JobRunner, "_may_start", lambda *_: False)
        with http(vace, tmp_path) as client:
            job = client.post("/v1/videos", data=fields, files=files).json()
    assert (job["status"], job["size"], job["seconds"]) == ("queued", "", "")

    with http(vace, tmp_path) as client:
        eventually(lambda: client.get(f"/v1/videos/{job['id']}").json()["completed_at"])
        job = client.get(f"/v1/videos/{job['id']}").json()
        frames, fps, _, _ = read_mp4(client.get(f"/v1/videos/{job['id']}/content").content)
    assert (job["size"], job["seconds"], fps) == ("48x32", "0.583333", 12)
    (expected,) = vace.generate(input=source, mask=mask, reference_images=people, **fields)
    write_video(expected.video, None, tmp_path / "expected.mp4")
    np.testing.assert_array_equal(frames, read_mp4((tmp_path / "expected.mp4").read_bytes())[0])


def test_seconds_are_counted_at_the_rate_of_the_input(vace, tmp_path):
    source = data_uri(mp4(tmp_path / "in.mp4", frames=12, fps=10).read_bytes())
    body = {"prompt": PROMPT, "input_reference": source, "seconds": 0.5, **SHORT}
    with http(vace, tmp_path) as client:
        answer = client.post("/v1/videos/sync", json=body | {"reference_images": uri(picture())})
    frames, fps, _, _ = read_mp4(answer.content)
    assert (len(frames), fps) == (5, 10)


@pytest.mark.parametrize("field", ["input_reference", "mask"])
def test_limits_hold_before_decoding_and_no_path_is_read(vace, tmp_path, monkeypatch, field):
    monkeypatch.setattr(clips, "shown_frames", None)
    limits = {"max_frames": 8, "max_pixels": 64 * 64, "max_video_pixels": 64 * 64 * 4}
    short = mp4(tmp_path / "short.mp4", frames=5)
    refusals = [
        ("--max-frames", mp4(tmp_path / "long.mp4", frames=9), {}),
        ("--max-frames", short, {"fps": 24}),
        ("--max-pixels", mp4(tmp_path / "wide.mp4", frames=2, size=(80, 64)), {}),
        ("--max-video-pixels", mp4(tmp_path / "both.mp4", frames=5, size=(64, 64)), {}),
        ("--max-video-pixels", short, {"size": "64x64"}),
    ]
    with http(vace, tmp_path, **limits) as client:

        def error(value, **options):
            answer = client.post("/v1/videos", json={"prompt": PROMPT, field: value, **options})
            assert answer.status_code == 400
            return answer.json()["error"]["message"]

        for flag, path, options in refusals:
            assert flag in error(data_uri(path.read_bytes()), **options)
        assert "must be an upload, a data URI or a URL" in error(str(short))
        assert "damaged" in error(data_uri(b"not a video"))


def test_speech_serves_a_sound_model_with_its_own_options_and_an_input(tmp_path_factory, tmp_path):
    sound = encode_audio(tone(8000, 0.25), "wav")
    options = {"seed": 3, "num_inference_steps": 2, "init_noise_level": 0.5}
    with (
        Omni(saved("StableAudio3Pipeline", tmp_path_factory.getbasetemp())) as omni,
        http(omni, tmp_path, max_audio_seconds=1) as client,
    ):

        def speech(**fields):
            body = {"input": PROMPT, "voice": "alloy", "response_format": "wav", **fields}
            return client.post("/v1/audio/speech", json=body)

        answer = speech(input_reference=data_uri(sound), **options)
        (expected,) = omni.generate(PROMPT, input=sound, **options)
        too_long = data_uri(encode_audio(tone(8000, 2), "wav"))
        assert "--max-audio-seconds" in speech(input_reference=too_long).text
        assert "--max-audio-seconds" in speech(duration=2).text
        assert "must be an upload" in speech(input_reference=__file__).text
    with wave.open(io.BytesIO(answer.content)) as file:
        assert (file.getnchannels(), file.getframerate()) == (2, 4000)
        samples = np.frombuffer(file.readframes(10**6), np.int16).reshape(-1, 2).T / 2**15
    np.testing.assert_allclose(samples, expected.audio.waveform, atol=1e-4)
