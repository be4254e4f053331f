"""Videos, through the SDK: on a tiny Wan, and on a stand-in that can be held and has sound."""

import base64
import io
import json
import resource
from contextlib import closing
from pathlib import Path

import av
import diffusers
import numpy as np
import openai
import psutil
import pytest
import torch
from PIL import Image

from omni_core.api import OmniError, Video
from omni_core.media.video import write_video
from omni_core.server.jobs.job import JobOrder, JobOwner
from omni_core.server.jobs.store import JobStore, Retention
from support import film
from support.runtime import eventually
from support.server import serving

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")

SMALL = {"width": 32, "height": 16, "num_frames": 5, "num_inference_steps": 2}
SMALL |= {"max_sequence_length": 8}


def serving_wan(checkpoint, *flags):
    """The tiny model cannot make the pipeline's default size."""
    overrides = json.dumps({"0": {"default_sampling_params": SMALL}})
    limits = "--max-frames", 40, "--max-video-pixels", 100_000
    return serving(checkpoint("wan"), "--stage-overrides", overrides, *limits, *flags)


def serving_film(folder, *flags):
    stage = {"stage_id": 0, "kind": "film", "max_queued_requests": 2}
    (deploy := folder / "film.yaml").write_text(json.dumps({"stages": [stage]}))
    flags = "--deploy", deploy, "--job-dir", folder / "jobs", *flags
    return serving(*flags, entry_points=film.ENTRY_POINTS)


@pytest.fixture(scope="module")
def wan(checkpoint):
    with serving_wan(checkpoint) as server:
        yield server


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("film")
    with serving_film(folder) as server:
        server.jobs = folder / "jobs"
        yield server


def made(server, prompt="a cat", **fields):
    return server.client.videos.create_and_poll(prompt=prompt, poll_interval_ms=10, **fields)


def ended(server, video):
    return server.client.videos.poll(video.id, poll_interval_ms=10)


def content(server, video, **query):
    return server.client.videos.download_content(video.id, **query).read()


def frames_of(data):
    with av.open(io.BytesIO(data)) as container:
        return np.array(
            [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)], int
        )


def held(server, gate):
    video = server.client.videos.create(prompt=f"wait {gate}")
    eventually(lambda: server.client.videos.retrieve(video.id).progress)
    return video


def png(colour):
    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_the_fewest_arguments_give_a_video_that_browsers_play(wan):
    video = made(wan)
    assert (video.status, video.progress, video.size) == ("completed", 100, "32x16")
    assert (video.seconds, video.prompt, video.model) == ("0.3125", "a cat", wan.model)
    assert video.created_at <= video.completed_at
    data = content(wan, video)
    assert eventually(lambda: wan.client.videos.retrieve(video.id).expires_at) > video.completed_at
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(io.BytesIO(data)) as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.pix_fmt, stream.frames) == ("h264", "yuv420p", 5)
    part = wan.http.get(f"/v1/videos/{video.id}/content", headers={"Range": "bytes=4-99"})
    assert (part.status_code, part.content) == (206, data[4:100])
    for variant, format in (("thumbnail", "WEBP"), ("spritesheet", "JPEG")):
        assert Image.open(io.BytesIO(content(wan, video, variant=variant))).format == format
    (store,) = (wan.folder / "omni/jobs").iterdir()
    assert all(path.stat().st_mode & 0o077 == 0 for path in (store, *store.iterdir()))


def test_each_field_reaches_diffusers_and_the_shift_does_not_stay(wan, checkpoint, tmp_path):
    def stock(shift):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint("wan"))
        pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
        sizes = SMALL | {"height": 32, "num_frames": 9, "num_inference_steps": 3}
        generator = torch.Generator().manual_seed(5)
        frames = pipeline(
            "a cat", "dog", guidance_scale=3, generator=generator, output_type="pil", **sizes
        ).frames[0]
        write_video(Video(sample=0, frames=frames, fps=2), None, tmp_path / "stock.mp4")
        return frames_of((tmp_path / "stock.mp4").read_bytes())

    fields = {"seed": 5, "fps": 2, "negative_prompt": "dog", "num_inference_steps": 3}
    fields |= {"extra_params": {"guidance_scale": 3}}
    video = made(wan, size="32x32", seconds="4", extra_body=fields | {"flow_shift": 0.2})
    assert (video.seed, video.seconds, video.size) == (5, "4", "32x32")
    fields |= {"prompt": "a cat", "height": 32, "num_frames": 9}
    fields["extra_params"] = json.dumps(fields["extra_params"])
    answer = wan.http.post("/v1/videos/sync", files={k: (None, str(v)) for k, v in fields.items()})
    assert (answer.headers["content-type"], answer.headers["x-seed"]) == ("video/mp4", "5")
    ours = frames_of(content(wan, video)), frames_of(answer.content)
    shifted, usual = stock(0.2), stock(3.0)
    # The encoder turns the last bit's rounding into noise, so each is held against both.
    for frames, same, other in zip(ours, (shifted, usual), (usual, shifted), strict=True):
        assert np.abs(frames - same).mean() < np.abs(frames - other).mean() / 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": "24x32"}, "multiples of 16"),
        ({"num_frames": 7}, "Try 5 or 9"),
        ({"num_frames": 41}, "--max-frames"),
        ({"seconds": "4"}, "`seconds` comes to 65.*--max-frames"),
        ({"size": "64x64", "num_frames": 37}, "151552 pixels.*--max-video-pixels"),
        ({"size": "64x64", "seconds": "2"}, "135168 pixels.*--max-video-pixels"),
        ({"size": "160x160"}, "128000 pixels.*--max-video-pixels"),
        ({"seconds": "1", "num_frames": 5}, "Give only one"),
        ({"extra_params": {"num_frames": 41}}, "--max-frames"),
        ({"extra_params": {"fps": 8}, "fps": 9}, "Give it once"),
        ({"extra_params": {"colour": "red"}}, "Unknown option"),
        ({"extra_params": {"attention_kwargs": 1}}, "attention_kwargs"),
        ({"flow_shift": 0}, "`flow_shift` must be"),
        ({"flow_shift": 101}, "`flow_shift` must be from 0.01 to 100"),
        ({"fps": 0}, "`fps` must be"),
        ({"seconds": "1", "frame_rate": 49}, "`seconds` comes to 49"),
        ({"fps": 8, "frame_rate": 9}, "disagree"),
        ({"lora": {"name": "any"}}, "--lora-dir"),
        ({"input_reference": {"file_id": "a"}}, "must be one picture"),
        ({"input_reference": __file__}, "must be an upload"),
    ],
)
def test_a_bad_request_is_refused_at_once(wan, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        wan.client.videos.create(prompt="a cat", extra_body=fields)


def test_a_busy_model_still_refuses_and_a_delete_stops_it(wan):
    videos = wan.client.videos
    long = videos.create(prompt="a", extra_body={"num_inference_steps": 1000, "num_frames": 37})
    eventually(lambda: videos.retrieve(long.id).progress)
    with pytest.raises(openai.BadRequestError, match="takes no input picture"):
        videos.create(prompt="a", input_reference=png("red"))
    with pytest.raises(openai.BadRequestError, match="another kind"):
        videos.create(prompt="a", extra_body={"scheduler": "ddim"})
    assert videos.delete(long.id).deleted
    assert made(wan).status == "completed"


def test_a_size_that_the_model_fails_on_is_not_the_stages_fault(wan):
    for _ in range(6):
        video = made(wan, size="1024x16")
        assert (video.status, video.error.code) == ("failed", "invalid_request")
    assert "`width`" in video.error.message
    assert wan.http.get("/health").status_code == 200


def test_jobs_survive_a_kill(checkpoint, tmp_path):
    slow = {"num_inference_steps": 150}
    with serving_wan(checkpoint, "--job-dir", tmp_path) as server:
        done = made(server)
        before = content(server, done)
        eventually(lambda: server.client.videos.retrieve(done.id).expires_at)
        done = server.client.videos.retrieve(done.id)
        running = server.client.videos.create(prompt="a dog", extra_body=slow)
        queued = server.client.videos.create(prompt="a cat", extra_body={"seed": done.seed})
        eventually(lambda: server.client.videos.retrieve(running.id).progress)
        server.process.kill()
    with closing(JobStore(tmp_path, Retention(0))) as store:
        order = JobOrder({"model": server.model, "prompt": "a", "seed": 0}, {}, {})
        foreign = store.add(order, JobOwner('["acme/another"]', 0))["id"]
    with serving_wan(checkpoint, "--job-dir", tmp_path) as server:
        refused = server.client.videos.poll(foreign, poll_interval_ms=10)
        assert (refused.status, refused.error.code) == ("failed", "model_not_found")
        assert server.client.videos.retrieve(done.id) == done
        assert [ended(server, job).status for job in (running, queued)] == ["completed"] * 2
        assert content(server, done) == before
        assert np.array_equal(frames_of(content(server, queued)), frames_of(before))
    assert {path.stem for path in tmp_path.glob("*.mp4")} == {done.id, running.id, queued.id}


def test_sound_is_aac_and_the_reference_arrives_in_each_form(stand_in):
    uri = f"data:image/png;base64,{base64.b64encode(png('red')).decode()}"
    as_url = {"prompt": "a cat", "input_reference": {"image_url": uri}}  # The SDK takes only files.
    posted = stand_in.client.post("/videos", body=as_url, cast_to=openai.types.Video)
    for video in (made(stand_in, input_reference=png("red")), ended(stand_in, posted)):
        data = content(stand_in, video)
        assert np.abs(frames_of(data) - (255, 0, 0)).max() < 8
    with av.open(io.BytesIO(data)) as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
        rate = container.streams.audio[0].rate
        sound = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert np.abs(np.fft.rfft(sound, rate)).argmax() == 440


def test_progress_the_queues_bound_and_cancelling(stand_in, tmp_path):
    videos = stand_in.client.videos
    running = held(stand_in, tmp_path / "never")
    first, second = (videos.create(prompt="a") for _ in range(2))
    states = [videos.retrieve(job.id) for job in (running, first)]
    assert [(job.status, job.progress) for job in states] == [("in_progress", 24), ("queued", 0)]
    assert stand_in.metric('omni_queue_depth{kind="film",stage="0"}') == 2
    with pytest.raises(openai.RateLimitError, match="max_queued_requests"):
        videos.create(prompt="a")
    with pytest.raises(openai.BadRequestError, match="in_progress"):
        content(stand_in, running)
    for video in (first, running):
        videos.delete(video.id)
        with pytest.raises(openai.NotFoundError):
            videos.retrieve(video.id)
    assert ended(stand_in, second).status == "completed"


def test_paging_goes_on_past_deleted_videos(stand_in):
    videos, ids = stand_in.client.videos, [made(stand_in).id for _ in range(5)]
    assert [job.id for job in videos.list(limit=2)][:5] == ids[::-1]
    assert [job.id for job in videos.list(limit=2, order="asc", after=ids[0])] == ids[1:]
    for video in videos.list(limit=2):
        videos.delete(video.id)
    assert videos.list().data == list(stand_in.jobs.glob("*.mp4")) == []


def test_a_fault_or_a_full_disk_fails_only_that_job(stand_in):
    broken = made(stand_in, "raise")
    assert (broken.status, broken.error.code) == ("failed", "server_error")
    with pytest.raises(openai.BadRequestError, match="This video failed"):
        content(stand_in, broken)
    process = psutil.Process(stand_in.process.pid)
    usual = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (2**19, usual[1]))  # Writes fail as on a full disk.
    try:
        large = made(stand_in, size="512x512")
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, usual)
    assert (large.status, large.error.code) == ("failed", "storage_full")
    assert not list(stand_in.jobs.glob("partial*"))
    assert made(stand_in).status == "completed"


def test_the_store_of_a_running_server_is_refused(stand_in):
    with pytest.raises(OmniError, match=r"Another server.*--job-dir"):
        JobStore(stand_in.jobs, Retention(0))


def test_draining_finishes_the_running_job_and_keeps_the_rest(tmp_path):
    gates = [tmp_path / name for name in "ab"]
    with serving_film(tmp_path, "--drain-timeout", 600) as server:
        running = held(server, gates[0])
        queued = server.client.videos.create(prompt=f"wait {gates[1]}")
        server.process.terminate()
        eventually(lambda: server.http.get("/health").status_code == 503)
        gates[0].touch()
        assert server.process.wait(120) == 0
    with serving_film(tmp_path, "--drain-timeout", 0) as server:
        assert server.client.videos.download_content(running.id).content
        eventually(lambda: server.client.videos.retrieve(running.id).expires_at)
        eventually(lambda: server.client.videos.retrieve(queued.id).progress)
        server.process.terminate()
        assert server.process.wait(120) == 0
    gates[1].touch()
    with serving_film(tmp_path, "--undownloaded-job-ttl", 0) as server:
        # What was downloaded keeps its term. The job that was cut short runs, and expires.
        eventually(lambda: [job.id for job in server.client.videos.list()] == [running.id])
        eventually(lambda: "The video is ready" in server.log)
        eventually(lambda: [p.stem for p in Path(tmp_path, "jobs").glob("*.mp4")] == [running.id])
