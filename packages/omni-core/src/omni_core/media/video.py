"""Reads and writes video."""

import math
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from omni_core.api import Audio, Video


def write_video(video: Video, audio: Audio | None, path: Path) -> None:
    """H.264, with AAC if there is sound. The index comes first, so that it plays as it loads."""
    import av

    # By name, since moving the index opens the file again. A relative name could read as a URL.
    name, faststart = str(path.absolute()), {"movflags": "+faststart"}
    with av.open(name, "w", format="mp4", container_options=faststart) as container:
        pictures = container.add_stream("h264", Fraction(video.fps).limit_denominator(1001))
        pictures.width, pictures.height = width, height = video.frames[0].size
        pictures.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        pictures.options = {"crf": "18", "colorspace": "smpte170m"}  # As `av` converts RGB.
        # Or, with AVX-512, the bytes vary with whatever was in the encoder's memory.
        pictures.options["x264-params"] = "cpu-independent=1"
        if audio is not None:
            layout = {1: "mono", 2: "stereo"}.get(len(audio.waveform), f"{len(audio.waveform)}c")
            is_usual = audio.sample_rate in (av.Codec("aac", "w").audio_rates or ())
            rate = audio.sample_rate if is_usual else 48000
            sound = container.add_stream("aac", rate, layout=layout)
            samples = np.ascontiguousarray(audio.waveform)
            block = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
            block.sample_rate, block.pts = audio.sample_rate, 0
            container.mux([*sound.encode(block), *sound.encode(None)])
        for frame in video.frames:
            container.mux(
                pictures.encode(av.VideoFrame.from_ndarray(np.asarray(frame.convert("RGB"))))
            )
        container.mux(pictures.encode(None))


def read_frames(path: Path, count: int, side: int) -> list[Image.Image]:
    """At most `count`, evenly spaced from the first, and shrunk to fit `side`."""
    import av

    images: list[Image.Image] = []
    with av.open(str(path.absolute())) as container:
        stride = math.ceil(container.streams.video[0].frames / count)
        for frame in islice(container.decode(video=0), 0, stride * (count - 1) + 1, stride):
            images.append(Image.fromarray(frame.to_ndarray(format="rgb24")))
            images[-1].thumbnail((side, side))
    return images
