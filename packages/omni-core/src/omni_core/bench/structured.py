"""Measures what holding answers to a JSON Schema costs of SmolLM2's decode speed.

One engine answers the same prompts freely and under the schema, in turns.
"""

import statistics
import time
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from omni_core.api import OmniError, Text
from omni_core.bench.pipeline_cases import TEXT_MODEL
from omni_core.bench.suite import Result, Suite, SuiteRun, interleave, summarize_times
from omni_core.bench.tables import Columns, format_table
from omni_core.runtime.omni import Omni

_ROUNDS = 9
_TOKENS = 96
_BATCHES = (1, 8)
_TEMPERATURES = {"greedy": 0.0, "sampled": 0.7}
_PLACES = ("Paris", "Cairo", "Lima", "Oslo", "Delhi", "Quito", "Rome", "Seoul")
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["guide", "cook", "driver"]},
        "born": {"type": "string", "format": "date"},
        "story": {"type": "string", "maxLength": 200},
    },
    "required": ["name", "age", "role", "born", "story"],
}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 10}
"""No answer to this ends within `_TOKENS`."""
_CONTENDERS: Mapping[str, Mapping[str, Any]] = {
    "free": {"ignore_eos": True},
    "schema": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "people", "schema": _PEOPLE, "strict": True},
        }
    },
}


class _Timing(NamedTuple):
    first_token_seconds: float
    seconds_per_token: float
    """From when every answer has begun, so that no prefill is counted."""


def _time_answers(omni: Omni, batch: int, options: Mapping[str, Any]) -> _Timing:
    prompts = [f"List ten people who live in {place}, as JSON." for place in _PLACES[:batch]]
    counts = [0] * batch
    marks = []
    start = time.perf_counter()
    for chunk in omni.stream(prompts, seed=0, max_tokens=_TOKENS, **options):
        if isinstance(chunk, Text):
            counts[chunk.request] += len(chunk.tokens)
            if all(counts):
                marks.append((time.perf_counter(), sum(counts)))
    if counts != [_TOKENS] * batch:
        raise OmniError(f"The answers have {counts} tokens, and each should have {_TOKENS}.")
    (first_time, first_count), (last_time, last_count) = marks[0], marks[-1]
    return _Timing(first_time - start, (last_time - first_time) / (last_count - first_count))


def _measure(omni: Omni, batch: int, drawing: str, rounds: int) -> Result:
    temperature = {"temperature": _TEMPERATURES[drawing]}
    timers = {
        name: partial(_time_answers, omni, batch, {**options, **temperature})
        for name, options in _CONTENDERS.items()
    }
    interleave(timers, 1)
    timings = interleave(timers, rounds)
    rows = {}
    for name, runs in timings.items():
        rows[name] = summarize_times([run.seconds_per_token for run in runs])
        rows[name]["first_token_s"] = statistics.median(run.first_token_seconds for run in runs)
    pairs = zip(rows["free"]["times_s"], rows["schema"]["times_s"], strict=True)
    ratio = summarize_times([free / held for free, held in pairs])
    return {
        "title": f"SmolLM2, {_TOKENS} tokens, batch {batch}, {drawing}",
        "rows": rows,
        "ratio": ratio["median_s"],
        "ratio_spread": ratio["spread"],
    }


def _run(run: SuiteRun) -> Iterator[Result]:
    with Omni(TEXT_MODEL, platform=run.platform) as omni:
        for batch, drawing in product(_BATCHES, _TEMPERATURES):
            yield _measure(omni, batch, drawing, run.rounds or _ROUNDS)


def _table(result: Result) -> str:
    columns: Columns = {
        "tokens/s": lambda row: f"{1 / row['median_s']:.0f}",
        "spread": lambda row: f"{row['spread']:.0%}",
        "first token": lambda row: f"{row['first_token_s'] * 1e3:.0f} ms",
    }
    ratio, spread = result["ratio"], result["ratio_spread"]
    note = f"under the schema it decodes at {ratio:.1%} of its free speed (spread {spread:.0%})"
    return format_table(result["title"], result["rows"], columns, [note])


SUITE = Suite(run=_run, table=_table, cpu_only=False)
