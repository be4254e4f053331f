"""Defines the suite that times transformers at their real widths on an accelerator."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from omni_core.bench.device import Comparison, DeviceSetup, device_suite
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.optimize import optimize

# Each method of quantization, and the relative error that it may add to a step's output.
_ADDED_ERRORS = {None: 0.0, "int8": 0.03, "fp8": 0.1}


@dataclass(frozen=True)
class DenoiserWorkload:
    """A DenoiserWorkload is a seeded diffusers transformer with real widths, and a few blocks."""

    title: str
    build: Callable[[DeviceSetup], tuple[Any, dict[str, Any]]]
    """Returns the model and the keywords of one step. It is called with the device as torch's
    default, and shrinks both in a trial."""


def _denoisers(setup: DeviceSetup) -> Iterator[Comparison]:
    for workload in chain.from_iterable(setup.workloads):  # Each family supplies a list.
        with setup.device:
            model, inputs = workload.build(setup)
        model = torch.nn.Module.to(model, setup.dtype).eval()
        for method in _ADDED_ERRORS:
            yield _denoiser(setup, workload.title, model, inputs, method)


def _denoiser(
    setup: DeviceSetup, title: str, model: Any, inputs: dict[str, Any], method: str | None
) -> Comparison:
    platform = setup.selector.backend.name
    optimized = optimize(copy.deepcopy(model), platform=platform, quantization=method)

    def step(denoiser: Any) -> Callable[[], Tensor]:
        return lambda: denoiser(**inputs).sample

    return Comparison(
        f"{title}, {method or 'unquantized'}",
        step(optimized),
        lambda: sorted(kernel_calls(optimized)),
        {"eager, unquantized": step(model)},
        setup.dtype,
        added_error=_ADDED_ERRORS[method],
    )


SUITE = device_suite(_denoisers)
