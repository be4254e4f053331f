"""Compares what two runs of a stage emitted, however each cut its output into chunks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from omni_core.api import Audio, Chunk, Notice, Preview, Progress, Tensors, Text

_SIGNALS = (Chunk, Notice, Preview, Progress)
_BOOKKEEPING_FIELDS = ("request", "stage", "sample")


def output_difference(
    actual: Sequence[Chunk], expected: Sequence[Chunk], tolerance: float
) -> str | None:
    """Returns how two outputs differ, or None if their text is equal and their numbers are close.

    `tolerance` is a relative L2 error. Progress and notices are not compared.
    """
    actual_values, expected_values = _values(actual), _values(expected)
    if actual_values.keys() != expected_values.keys():
        return f"it gave {sorted(actual_values)}, not {sorted(expected_values)}"
    for name, expected_value in expected_values.items():
        value = actual_values[name]
        if isinstance(value, str) or isinstance(expected_value, str):
            if str(value) != str(expected_value):
                return f"{name} is {value!r:.60}, not {expected_value!r:.60}"
        elif value.shape != expected_value.shape:
            return f"{name} has {value.size} numbers, not {expected_value.size}"
        else:
            size = max(float(np.linalg.norm(expected_value)), 1e-30)
            error = float(np.linalg.norm(value - expected_value)) / size
            if not error <= tolerance:  # NaN fails too.
                return f"{name} has a relative error of {error:.1e}"
    return None


def _values(chunks: Sequence[Chunk]) -> dict[str, str | NDArray[np.float64]]:
    """Joins the pieces of each field of each sample, into one string or one flat array."""
    texts: dict[str, str] = defaultdict(str)
    arrays: dict[str, list[NDArray[np.float64]]] = defaultdict(list)
    last_values: dict[str, str] = {}
    for chunk in chunks:
        if type(chunk) in _SIGNALS:
            continue
        prefix = f"sample {getattr(chunk, 'sample', 0)}'s {type(chunk).__name__}"
        if isinstance(chunk, Text):  # Its counts of cached tokens differ from run to run.
            texts[f"{prefix}.text"] += chunk.text
            last_values[f"{prefix}.finish_reason"] = str(chunk.finish_reason)
        elif isinstance(chunk, Audio):
            arrays[f"{prefix}.waveform"] += _arrays_in(chunk.waveform.T)
            last_values[f"{prefix}.sample_rate"] = str(chunk.sample_rate)
        elif isinstance(chunk, Tensors):
            for key, tensor in chunk.tensors.items():
                arrays[f"{prefix}[{key!r}]"] += _arrays_in(tensor)
        else:
            for declared in fields(chunk):
                name, value = f"{prefix}.{declared.name}", getattr(chunk, declared.name)
                if isinstance(value, str):
                    texts[name] += value
                elif declared.name not in _BOOKKEEPING_FIELDS:
                    arrays[name] += _arrays_in(value)
                if isinstance(value, Image):
                    last_values[f"{name}.size"] = str(value.size)
    joined = {name: np.concatenate(pieces) for name, pieces in arrays.items() if pieces}
    return {**texts, **joined, **last_values}


def _arrays_in(value: object) -> Iterator[NDArray[np.float64]]:
    if isinstance(value, torch.Tensor):
        yield value.detach().cpu().double().numpy().ravel()
    elif isinstance(value, np.ndarray | Image | int | float):
        yield np.asarray(value, np.float64).ravel()
    elif isinstance(value, dict):
        for key in sorted(value):
            yield from _arrays_in(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _arrays_in(item)
