"""Saves a case's pipeline, calls it as a user of diffusers does, and measures differences."""

import json
import math
import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from sweep.case import PROMPT

OTHER_PROMPT = "two blue dogs run in deep snow"
_FIELDS = {
    "images": ("images", "image"),
    "frames": ("frames", "videos", "video"),
    "audio": ("audios", "audio", "sound"),
}


def save(case, folder):
    if case.parts is None:
        (folder / "model_index.json").write_text(json.dumps({"_class_name": case.name}))
    else:
        case.build().save_pretrained(str(folder))


def two_copies(case, folder):
    """Returns the stock pipeline, and the same model as `Omni` takes it."""

    def saved_and_loaded():
        save(case, folder)
        return case.load(folder)

    if case.unloadable is None:
        return saved_and_loaded(), str(folder)
    with pytest.raises(Exception, match=re.escape(case.unloadable)):
        saved_and_loaded()
    return case.build(), case.build()


def sample(case, pipeline, arguments, seed):
    """Returns one sample's `images`, `frames` and `audio` as arrays, those that it has."""
    torch.manual_seed(seed)  # Some pipelines take no generator, or leave it out of some draws.
    if "generator" in case.parameters:
        arguments = {**arguments, "generator": torch.Generator().manual_seed(seed)}
    output = case.call(pipeline, dict(arguments)) if case.call else pipeline(**arguments)
    if type(output) is not dict:
        output = _first_sample(output)
    return {kind: _array(kind, value) for kind, value in output.items()}


def samples_of(result, count):
    """Returns the samples of omni's result, each in the form that `sample` returns."""
    each = len(result.images) // count
    made = {
        "images": [result.images[i * each : (i + 1) * each] for i in range(count if each else 0)],
        "frames": [list(video.frames) for video in result.videos],
        "audio": [audio.waveform for audio in result.audios],
    }
    return [
        {kind: _array(kind, values[index]) for kind, values in made.items() if values}
        for index in range(count)
    ]


def shapes(sample):
    return {kind: array.shape for kind, array in sample.items()}


def distance(sample, other):
    """Returns the largest difference: in levels of 255, or in thousandths of the sound's peak."""
    if shapes(sample) != shapes(other):
        return math.inf
    units = {kind: np.abs(sample[kind]).max() / 1000 if kind == "audio" else 1 for kind in sample}
    return max(np.abs(sample[kind] - other[kind]).max() / units[kind] for kind in sample)


def changed(name, value):
    """Returns another prompt, picture, clip or recording, or None for any other argument."""
    if name == "prompt" and isinstance(value, str):
        return value.replace(PROMPT, OTHER_PROMPT) if PROMPT in value else OTHER_PROMPT
    if isinstance(value, Image.Image):
        return ImageOps.flip(ImageOps.mirror(value))
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.flip(-1)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return value[..., ::-1].copy()
    if isinstance(value, list) and value:
        items = [changed(name, item) for item in value]
        return None if any(item is None for item in items) else items
    return None


def _first_sample(output):
    found = {}
    for kind, names in _FIELDS.items():
        values = [getattr(output, name, None) for name in names]
        if (batch := next((value for value in values if value is not None), None)) is not None:
            found[kind] = batch if kind == "images" else batch[0]
    return found


def _array(kind, value):
    if kind == "audio":
        return np.atleast_2d(np.asarray(value, np.float32))
    # A grey map may come with a picture in colour.
    array = np.stack(np.broadcast_arrays(*map(np.atleast_3d, value)))
    assert np.isfinite(array).all()
    levels = array if array.dtype == np.uint8 else (array.clip(0, 1) * 255).round()
    return levels.astype(np.float32)
