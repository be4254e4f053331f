"""Asks a diffusers family for one sample, by the stock library, `Omni` or HTTP, and compares."""

import base64
import io
from contextlib import contextmanager

import av
import diffusers
import numpy as np
from PIL import Image
from starlette.testclient import TestClient

from omni_core.bench.diffusers_case import PROMPT, omni_output, stock_output
from omni_core.config.server import server_settings
from omni_core.server.app import build_app
from omni_core.server.service import Service


def stock(folder, seed=3, kind=diffusers.DiffusionPipeline, flow_shift=None, **options):
    pipeline = kind.from_pretrained(folder)
    if flow_shift:
        scheduler = pipeline.scheduler
        pipeline.scheduler = scheduler.from_config(scheduler.config, flow_shift=flow_shift)
    return stock_output(pipeline, PROMPT, seed, **options)


def ours(omni, seed=3, prompt=PROMPT, **options):
    return omni_output(omni, prompt, seed, **options)


def distance(actual, expected):
    """The most, in levels of a picture. For sound, a level is 0.1% of its peak."""
    most = 0
    for a, b in zip(actual, expected, strict=True):
        level = 1 if isinstance(b, Image.Image) else float(abs(b).max()) / 1000
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert a.shape == b.shape
        most = max(most, abs(a - b).max() / level)
    return most


@contextmanager
def http(omni, folder, **settings):
    """The server's app in this process, since a process for each family would take minutes."""
    settings = server_settings({"job_dir": str(folder / "jobs"), **settings}, {})
    app = build_app(Service(omni, settings, "tiny", None))
    with TestClient(app, "http://127.0.0.1") as client:
        yield client


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def uri(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def pictures_in(answer):
    assert answer.status_code == 200, answer.text
    files = (base64.b64decode(item["b64_json"]) for item in answer.json()["data"])
    return [Image.open(io.BytesIO(file)) for file in files]


def read_mp4(content):
    """Its frames, their rate, its sound or None, and the sound's rate."""
    with av.open(io.BytesIO(content)) as file:
        fps = file.streams.video[0].average_rate
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    with av.open(io.BytesIO(content)) as file:
        if not file.streams.audio:
            return frames, fps, None, None
        sound = np.concatenate([block.to_ndarray() for block in file.decode(audio=0)], axis=1)
        return frames, fps, sound, file.streams.audio[0].rate
