"""Tells when several inputs are several requests, and names each one's output after its input."""

import os
from collections import Counter
from collections.abc import Sequence
from numbers import Number
from pathlib import Path
from typing import Any

from omni_core.api import Audio, InputError, Text
from omni_core.runtime.executors.base import StageInfo
from omni_core.runtime.graph import PipelineRun

_MAX_STEM_BYTES = 200


def split_inputs(first_stage: StageInfo, input: Any, prompts: Sequence[str | None]) -> list[Any]:
    """Returns the input of each request. For most models, a list is the input of just one."""
    has_prompt = any(prompt is not None for prompt in prompts)
    if not (is_list_of_inputs(input) and _reads_one_input(first_stage, has_prompt)):
        return [input]
    if len(input) > 1 and len(prompts) > 1:
        raise InputError(
            "There are several prompts and several recordings. Give one prompt for all of them, "
            "or make a call for each."
        )
    return list(input)


def is_list_of_inputs(input: object) -> bool:
    """Returns whether it is a list or a tuple, other than samples or a pair (samples, rate)."""
    return isinstance(input, list | tuple) and not any(isinstance(item, Number) for item in input)


def input_paths(runs: Sequence[PipelineRun]) -> dict[int, Path]:
    """Returns the file that each request transcribes or reads aloud, by the request's position."""
    paths = {}
    for run in runs:
        task = run.tasks[0]
        source = task.request.input
        is_its_subject = _reads_one_input(task.pool.info, task.request.prompt is not None)
        if is_its_subject and isinstance(source, str | os.PathLike):
            paths[run.position] = Path(source)
    return paths


def output_stems(runs: Sequence[PipelineRun]) -> dict[int, str]:
    """Returns what each of `input_paths` gives its output as a name, without an extension.

    Inputs that would give the same name, such as talk.mp3 and old/Talk.wav, add their numbers.
    """
    stems = {}
    for position, path in input_paths(runs).items():
        stem = path.stem
        while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
            stem = stem[:-1]
        stems[position] = stem
    counts = Counter(stem.casefold() for stem in stems.values())
    return {
        position: stem if counts[stem.casefold()] == 1 else f"{stem}-{position + 1:02d}"
        for position, stem in stems.items()
    }


def _reads_one_input(stage: StageInfo, has_prompt: bool) -> bool:
    """A speaker that has a prompt takes its input for something else, such as a voice to clone."""
    is_speaker = stage.takes == (Text,) and stage.makes is Audio and not stage.is_diffusion
    return stage.transcribes or (is_speaker and not has_prompt)
