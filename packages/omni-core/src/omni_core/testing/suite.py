"""In order: the contract, every kernel, automatic selection, tiny pipelines, offload."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from omni_core.testing import contract, kernels, offload, pipelines
from omni_core.testing.subject import Subject, record_of


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Subject], str]
    """Says what it covered, or raises."""
    kernel: str | None = None


def checks(backend: str) -> list[Check]:
    platform: Any = record_of(backend).factory()
    return [
        *(Check(f"contract/{check.__name__}", check) for check in contract.CHECKS),
        *(
            Check(f"{k.operator}/{k.name}", partial(kernels.check, k.operator, k.name), k.name)
            for k in platform.kernels()
        ),
        Check("attention/automatic", partial(kernels.check, "attention", None)),
        *(
            Check(f"pipeline/{name}", partial(pipelines.check, build))
            for name, build in pipelines.PIPELINES.items()
        ),
        *(Check(f"offload/{mode}", partial(offload.check, mode)) for mode in ("module", "layer")),
    ]
