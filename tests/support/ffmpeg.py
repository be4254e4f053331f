"""FFmpeg's command line, which makes files for tests and judges how omni reads them."""

import io
import shlex
import subprocess

import numpy as np


def ffmpeg(arguments, folder):
    """Runs it in `folder`, and returns its standard output."""
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *shlex.split(arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def shown(path, filters="null"):
    """The frames that it decodes, as [frames, height, width, 3]."""
    each_frame = "-fps_mode passthrough -pix_fmt rgb24 -c:v ppm -f image2pipe"
    file = io.BytesIO(ffmpeg(f"-i {path.name} -vf {filters} {each_frame} -", path.parent))
    frames = []
    while file.readline():  # A PPM file is three lines of header, and then its pixels.
        width, height = map(int, file.readline().split())
        file.readline()
        pixels = np.frombuffer(file.read(height * width * 3), np.uint8)
        frames.append(pixels.reshape(height, width, 3))
    return np.stack(frames)


def played(path, rate=16000):
    """The mono samples that it decodes, placed by their timestamps."""
    timed = "-af aresample=async=1:first_pts=0"
    data = ffmpeg(f"-i {path.name} -vn {timed} -ac 1 -ar {rate} -f f32le -", path.parent)
    return np.frombuffer(data, np.float32)
