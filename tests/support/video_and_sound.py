"""Tiny checkpoints that take video or sound, and files to give them."""

from functools import cache

import av
import numpy as np
from PIL import Image

from omni_core.api import Audio, Video
from omni_core.media.video import write_video
from sweep.case import clip
from sweep.cases import sound, wan

SHORT = {"num_inference_steps": 2, "max_sequence_length": 16}
EDIT = SHORT | {"num_inference_steps": 4, "strength": 0.5}


@cache
def saved(name, root):
    """Returns the folder of a checkpoint from the sweep, by its class."""
    (case,) = (case for case in (*wan.CASES, *sound.CASES) if case.name == name)
    case.build().save_pretrained(root / name)
    return str(root / name)


def mp4(path, frames=7, size=(48, 32), fps=12, seed=0, with_sound=False):
    """Writes a video, and returns its path."""
    audio = tone(8000, frames / fps) if with_sound else None
    write_video(Video(sample=0, frames=clip(frames, seed, size), fps=fps), audio, path)
    return path


def frames_in(path):
    with av.open(str(path)) as file:
        return [Image.fromarray(frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]


def tone(rate, seconds, hertz=300):
    wave = np.sin(np.arange(round(rate * seconds)) * 2 * np.pi * hertz / rate) / 2
    return Audio(sample=0, waveform=wave[None].astype(np.float32), sample_rate=rate)


def levels_apart(frames, others):
    frames, others = np.stack(list(frames)).astype(int), np.stack(list(others)).astype(int)
    assert frames.shape == others.shape
    return abs(frames - others).max()
