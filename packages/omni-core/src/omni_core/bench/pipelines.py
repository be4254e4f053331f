"""Defines the pipeline suites: stages on real models, beside the same models called directly."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from omni_core.bench import hand_off
from omni_core.bench import pipeline_cases as cases
from omni_core.bench.race import Contenders, race, race_table
from omni_core.bench.speech import first_sound
from omni_core.bench.speech.recordings import spoken_sentences
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.bench.tables import MIB


class _Race(NamedTuple):
    title: str
    contenders: Contenders
    rounds: int


def _text(folder: Path, platform: str) -> Iterator[_Race]:
    for count, load_name, rounds in ((1, "one request", 9), (8, "eight at once", 5)):
        title = f"SmolLM2, {cases.TOKENS} tokens, {load_name}"
        contenders = {
            "transformers": partial(cases.transformers_text, count),
            "omni": partial(cases.omni_text, count, platform),
        }
        yield _Race(title, contenders, rounds)


def _voice(run: SuiteRun) -> Iterator[Result]:
    (question,) = spoken_sentences([cases.QUESTION])
    contenders = {
        "sequential script": partial(cases.sequential_voice, question),
        "omni": partial(cases.omni_voice, question, run.platform),
    }
    rows = race(contenders, run.threads, run.rounds or 5)
    yield {"title": f"voice-chat, an answer of {cases.TOKENS} tokens", "contenders": rows}
    yield first_sound.measure(run)


def _voice_table(result: Result) -> str:
    return first_sound.table(result) if "questions" in result else race_table(result)


def _batching(folder: Path, platform: str) -> Iterator[_Race]:
    contenders: Contenders = {
        "diffusers, one by one": cases.diffusers_pictures,
        "omni, one batch": partial(cases.omni_pictures, platform, concurrently=False),
        "omni": partial(cases.omni_pictures, platform, concurrently=True),
    }
    yield _Race("eight concurrent requests for one picture", contenders, rounds=5)


def _hand_off(folder: Path, platform: str) -> Iterator[_Race]:
    contenders: Contenders = {
        "memory copy": hand_off.memory_copy,
        "omni": partial(hand_off.between_workers, folder, platform),
    }
    title = f"{hand_off.BYTES // MIB} MiB from one worker process to another"
    yield _Race(title, contenders, rounds=21)


def _suite(races: Callable[[Path, str], Iterator[_Race]]) -> Suite:
    def run_races(run: SuiteRun) -> Iterator[Result]:
        with tempfile.TemporaryDirectory() as folder:
            for title, contenders, rounds in races(Path(folder), run.platform):
                rows = race(contenders, run.threads, run.rounds or rounds)
                yield {"title": title, "contenders": rows}

    return Suite(run=run_races, table=race_table)


TEXT = _suite(_text)
VOICE = Suite(run=_voice, table=_voice_table)
BATCHING = _suite(_batching)
HAND_OFF = _suite(_hand_off)
