"""FFmpeg's command line, which makes files for tests and judges how omni reads them."""

import shlex
import subprocess

import numpy as np
from PIL import Image


def ffmpeg(arguments, folder):
    """Runs it in `folder`, and returns its standard output."""
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *shlex.split(arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def shown(path, filters="null"):
    """The frames that it decodes, as [frames, height, width, 3]."""
    decode = f"-i {path.name} -vf {filters} -pix_fmt rgb24"
    ffmpeg(f"{decode} -frames:v 1 first.bmp", path.parent)
    with Image.open(path.parent / "first.bmp") as first:
        width, height = first.size
    data = ffmpeg(f"{decode} -fps_mode passthrough -f rawvideo -", path.parent)
    return np.frombuffer(data, np.uint8).reshape(-1, height, width, 3)


def played(path, rate=16000):
    """The mono samples that it decodes, placed by their timestamps."""
    timed = "-af aresample=async=1:first_pts=0"
    data = ffmpeg(f"-i {path.name} -vn {timed} -ac 1 -ar {rate} -f f32le -", path.parent)
    return np.frombuffer(data, np.float32)
