"""Measures omni's overhead on a family's request, and checks its output against the stock library.

The checkpoints are seeded and shrunk. Their speed says little of the real models', so it is not
compared. Their overhead is an upper bound, since it does not grow with a model's width.
"""

import pkgutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from omni_core.bench.overhead import StockClock
from omni_core.bench.race import race
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.bench.tables import format_lines
from omni_core.bench.worker import Run
from omni_core.plugin import OmniError
from omni_core.runtime.omni import Omni, pipeline_of

Functions = Iterable[tuple[Any, str]]
"""Functions to patch, as (owner, attribute). An owner is an instance, or omni's class or module."""


def first_stage(omni: Omni) -> Any:
    """Returns the first of the stages that run in this process."""
    return next(iter(pipeline_of(omni).local_stages().values()))


def _open_in_float32(folder: Path, platform: str) -> Omni:
    return Omni(folder, platform=platform, dtype="float32")


def _no_functions(omni: Omni) -> Functions:
    return ()


@dataclass(frozen=True, kw_only=True)
class FamilyCase:
    """A FamilyCase is one request, as omni serves it and as the stock library does.

    An output is text, numbers, pictures, arrays or tensors, alone or in lists and tuples.
    Pictures may differ by one level, and floats by 0.1% of their norm. The rest must be equal.
    """

    title: str
    library: str
    """The stock contender's name."""
    save: Callable[[Path], object]
    """Writes the checkpoint into an empty folder."""
    load_stock: Callable[[Path], Callable[[], Any]]
    """Loads it with the stock library, and returns one request, which returns its output."""
    open_omni: Callable[[Path, str], Omni] = _open_in_float32
    """Opens it on a platform. The stages must be in this process."""
    ask_omni: Callable[[Omni], Any]
    """Returns the same request's output, or a dict of "output" and "first_audio_s"."""
    stock_calls: Callable[[Omni], Functions]
    """Returns the functions that do the stock code's work. All other time is overhead."""
    omni_callbacks: Callable[[Omni], Functions] = _no_functions
    """Returns omni's functions that the stock code calls, such as the one that reports a step."""
    omni_blocks: Callable[[Omni], Functions] = _no_functions
    """Returns omni's context managers, if a whole `with` block is such a callback."""
    rounds: int = 5


def family_suite(cases: str) -> Suite:
    """Returns the suite for a sequence of `FamilyCase`s.

    They are given as a reference, "module:name", which each contender's process imports.
    """
    return Suite(run=partial(_run, cases), table=_table)


def _run(cases: str, run: SuiteRun) -> Iterator[Result]:
    for index, case in enumerate(pkgutil.resolve_name(cases)):
        with tempfile.TemporaryDirectory() as folder:
            case.save(Path(folder))
            contenders = {
                case.library: partial(_load_stock, cases, index, Path(folder)),
                "omni": partial(_load_omni, cases, index, Path(folder), run.platform),
            }
            rows = race(contenders, run.threads, run.rounds or case.rounds)
        yield {"title": case.title, "contenders": rows}


def _table(result: Result) -> str:
    omni = result["contenders"]["omni"]
    lines = [
        f"omni's output {'differs from' if omni['error'] else 'equals'} the stock library's",
        f"{omni['overhead']:.1%} of its {omni['median_s']:.2f} s is outside the stock code",
    ]
    if "first_audio_s" in omni:
        lines.append(f"its first audio comes after {omni['first_audio_s']:.2f} s")
    return format_lines(result["title"], lines)


def _load_stock(cases: str, index: int, folder: Path) -> Run:
    case: FamilyCase = pkgutil.resolve_name(cases)[index]
    return partial(_timed, case.load_stock(folder))


def _load_omni(cases: str, index: int, folder: Path, platform: str) -> Run:
    case: FamilyCase = pkgutil.resolve_name(cases)[index]
    omni = case.open_omni(folder, platform)
    clock = StockClock()
    for owner, name in case.stock_calls(omni):
        clock.watch(owner, name, is_stock=True)
    for owner, name in case.omni_callbacks(omni):
        clock.watch(owner, name, is_stock=False)
    for owner, name in case.omni_blocks(omni):
        clock.watch_block(owner, name)

    def run() -> Result:
        clock.seconds = 0
        result = _timed(lambda: case.ask_omni(omni))
        if not clock.seconds:
            raise OmniError(f"In {case.title!r}, none of the `stock_calls` ran. Correct them.")
        return result | {"overhead": 1 - clock.seconds / result["seconds"]}

    return run


def _timed(request: Callable[[], Any]) -> Result:
    started = perf_counter()
    answer = request()
    seconds = perf_counter() - started
    result = dict(answer) if isinstance(answer, Mapping) else {"output": answer}
    return result | {"output": _as_arrays(result["output"]), "seconds": seconds}


def _as_arrays(output: Any) -> Any:
    if isinstance(output, list | tuple):
        return [_as_arrays(item) for item in output]
    if torch.is_tensor(output):
        return (output.float() if output.is_floating_point() else output).numpy(force=True)
    return np.array(output) if isinstance(output, Image) else output
