"""Speeds speech up without raising its pitch, through FFmpeg's `atempo` filter."""

from collections.abc import Iterable, Iterator
from typing import Any

import av
import numpy as np

from omni_core.media.samples import Samples


def speed_up(sounds: Iterable[Samples], speed: float, rate: int) -> Iterator[Samples]:
    """Yields a piece, which may be empty, for each piece of a sound, and then the remainder."""
    graph = av.filter.Graph()
    # Above 2, one filter skips samples in place of blending them.
    steps = [speed] if speed <= 2 else [2, speed / 2]
    graph.link_nodes(
        graph.add_abuffer(format="flt", sample_rate=rate, layout="mono"),
        *(graph.add("atempo", str(step)) for step in steps),
        graph.add("abuffersink"),
    ).configure()
    for sound in sounds:
        if len(sound):
            frame = av.AudioFrame.from_ndarray(sound[None], format="flt", layout="mono")
            frame.sample_rate = rate
            graph.push(frame)
        yield _drain(graph)
    graph.push(None)
    yield _drain(graph)


def _drain(graph: Any) -> Samples:
    pieces = [np.zeros(0, np.float32)]
    while True:
        try:
            pieces.append(graph.pull().to_ndarray()[0])
        except (BlockingIOError, EOFError):
            return np.clip(np.concatenate(pieces), -1, 1)
