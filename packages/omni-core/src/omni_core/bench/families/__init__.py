"""`omni bench families`: each model family beside its stock library, on seeded weights.

A module of this package that has `CASES`, a sequence of `cases.Case`, is a family. `qwen_image.py`
runs alone as `omni bench family-qwen-image`. The tests import the same modules' builders.
"""

import pkgutil
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

from omni_core.bench import pipelines
from omni_core.bench.families import cases
from omni_core.bench.pipelines import Result

_HERE = Path(__file__).parent

# Read as text, since importing every family would slow each `omni bench` by seconds.
SUITES = {
    f"family-{own.name.replace('_', '-')}": f"{__name__}.{own.name}"
    for own in pkgutil.iter_modules([str(_HERE)])
    if not own.ispkg and re.search(r"^CASES\b", (_HERE / f"{own.name}.py").read_text(), re.M)
}


def run_suite(name: str, platform: str, threads: int, rounds: int | None) -> Iterator[Result]:
    for position, case in enumerate(import_module(SUITES[name]).CASES):
        with tempfile.TemporaryDirectory() as folder:
            case.save(Path(folder))
            where = SUITES[name], position, Path(folder)
            contenders = {
                case.library: partial(cases.stock_contender, *where),
                "omni": partial(cases.omni_contender, *where, platform),
            }
            rows = pipelines.race(contenders, threads, rounds or case.rounds)
        yield {"title": case.title, "contenders": rows}


def table(result: Result) -> str:
    share = result["contenders"]["omni"]["overhead"]
    return f"{pipelines.table(result)}\n  omni's time outside the stock code: {share:.1%}"
