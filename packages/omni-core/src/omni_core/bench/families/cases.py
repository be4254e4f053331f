"""What a family gives the benchmark, and how its two contenders are timed.

Framework overhead is the share of a request's wall time in which no thread is in the stock code.
Both come from the same run, so the machine's noise all but cancels.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from omni_core.bench.pipeline_cases import Run
from omni_core.runtime.omni import Omni

Functions = Iterable[tuple[Any, str]]
"""Each as its owner and its name. An owner is an instance, or one of our own classes or modules."""


def _open(folder: Path, platform: str) -> Omni:
    return Omni(folder, platform=platform, dtype="float32")


def model_calls(omni: Omni) -> Functions:
    """The entry points of each stage's `components`."""
    for stage in omni._stages.values():
        for part in getattr(stage, "components", {}).values():
            names = ("forward", "encode", "decode") if isinstance(part, torch.nn.Module) else ()
            yield from ((part, name) for name in names if hasattr(part, name))


@dataclass(frozen=True, kw_only=True)
class Case:
    """An output is text, numbers, pictures, arrays or tensors, alone or in lists and tuples.

    Pictures may differ by one level, and floats by 0.1% of their norm. The rest must be equal.
    """

    title: str
    library: str
    """The stock contender's name."""
    save: Callable[[Path], object]
    """Writes the checkpoint into an empty folder."""
    stock: Callable[[Path], Callable[[], Any]]
    """Loads it with the stock library, and returns one request, which returns its output."""
    open: Callable[[Path, str], Omni] = _open
    """Given the folder and the platform. The stages must be in this process."""
    ask: Callable[[Omni], Any]
    """Returns the same request's output, or a dict of "output" and "first_audio_s"."""
    inside: Callable[[Omni], Functions] = model_calls
    """The calls that are the stock code's work."""
    outside: Callable[[Omni], Functions] = lambda omni: ()
    """Our own work that those call back, such as reporting a step."""
    rounds: int = 5


class Clock:
    """Adds up the time in which any thread's innermost watched call is the stock code's."""

    def __init__(self) -> None:
        self.seconds, self._since, self._lock = 0.0, 0.0, threading.Lock()
        self._inside: set[int] = set()

    def watch(self, owner: Any, name: str, is_stock: bool) -> None:
        function = getattr(owner, name)

        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            was_stock = self._enter(is_stock)
            try:
                return function(*args, **kwargs)
            finally:
                self._enter(was_stock)

        setattr(owner, name, watched)

    def _enter(self, is_stock: bool) -> bool:
        with self._lock:
            now, thread = perf_counter(), threading.get_ident()
            self.seconds += now - self._since if self._inside else 0
            self._since, was_stock = now, thread in self._inside
            (self._inside.add if is_stock else self._inside.discard)(thread)
            return was_stock


def stock_contender(module: str, position: int, folder: Path) -> Run:
    request = import_module(module).CASES[position].stock(folder)
    return lambda: _timed(request)


def omni_contender(module: str, position: int, folder: Path, platform: str) -> Run:
    case: Case = import_module(module).CASES[position]
    omni, clock = case.open(folder, platform), Clock()
    for functions, is_stock in ((case.inside, True), (case.outside, False)):
        for owner, name in functions(omni):
            clock.watch(owner, name, is_stock)

    def run() -> dict[str, Any]:
        clock.seconds = 0
        found = _timed(lambda: case.ask(omni))
        return found | {"overhead": 1 - clock.seconds / found["seconds"]}

    return run


def _timed(request: Callable[[], Any]) -> dict[str, Any]:
    started = perf_counter()
    answer = request()
    seconds = perf_counter() - started
    found = dict(answer) if isinstance(answer, Mapping) else {"output": answer}
    return found | {"output": _plain(found["output"]), "seconds": seconds}


def _plain(output: Any) -> Any:
    if isinstance(output, list | tuple):
        return list(map(_plain, output))
    if torch.is_tensor(output):
        return (output.float() if output.is_floating_point() else output).numpy(force=True)
    return np.array(output) if isinstance(output, Image) else output
