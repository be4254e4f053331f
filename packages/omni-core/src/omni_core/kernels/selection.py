"""Picks a kernel for each problem, and keeps the reasons why better-ranked ones refused."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core.api import InputError, Kernel, Platform, Problem, StageSetup
from omni_core.kernels import fused, reference, segments
from omni_core.kernels.limits import refusal, wrong_architecture
from omni_core.plugin import Backend
from omni_core.plugin.errors import summarize, unknown

log = logging.getLogger("omni_core")

FAILED_FIRST_USE = "on first use it"


class Route(NamedTuple):
    """Where a call went, in names only."""

    operator: str
    kernel: str | None
    """None when the call never reached kernel selection."""
    refusals: tuple[tuple[str, str], ...]
    """Kernel names and their reasons, in ranking order."""


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    function: Callable[[Any], Tensor]
    route: Route
    is_reference: bool


class Selector:
    """One confirmed platform's kernels."""

    def __init__(self, backend: Backend, platform: Platform, checks_first_use: bool = True) -> None:
        self._checks_first_use = checks_first_use
        self.backend = backend
        self.platform = platform
        self.architecture = platform.architecture()
        self.compiled_routes: Counter[Route] = Counter()
        self.direct_routes: Counter[Route] = Counter()
        """The calls that stages have made through `apply`."""
        self._kernels = (*self._ranked(), *reference.KERNELS.values())
        self._functions: dict[tuple[str, str], Callable[[Any], Tensor]] = {}
        self._faults: dict[tuple[str, str], str] = {}
        self._checked: set[object] = set()
        self.choose = lru_cache(maxsize=4096)(self._choose)

    def _ranked(self) -> list[Kernel]:
        defaults = self.backend.defaults
        order = defaults.get(f"kernel_order.{self.architecture}") or defaults.get("kernel_order")
        names: Any = order.value if order else ()
        place = {name: index for index, name in enumerate(names)}
        return sorted(self.platform.kernels(), key=lambda k: place.get(k.name, len(place)))

    def apply(self, call: Any) -> Tensor:
        """Runs a call to a fused operator on the best kernel that takes it."""
        output, choice = self.run(fused.fused_problem(call), None, lambda kernel: call)
        self.direct_routes[choice.route] += 1
        return output

    def retired(self) -> dict[str, str]:
        """Returns the kernels that failed their first use, with what went wrong."""
        faults = self._faults.items()
        return {name: fault for (_, name), fault in faults if fault.startswith(FAILED_FIRST_USE)}

    def ranking(self, operator: str) -> list[Kernel]:
        return [kernel for kernel in self._kernels if kernel.operator == operator]

    def named(self, operator: str, name: str) -> Kernel:
        kernels = {kernel.name: kernel for kernel in self.ranking(operator)}
        if name not in kernels:
            raise unknown(f"{operator} kernel for platform {self.backend.name!r}:", name, kernels)
        return kernels[name]

    def run(
        self, problem: Problem, wanted: str | None, prepare: Callable[[Kernel], object]
    ) -> tuple[Tensor, Choice]:
        """`prepare` builds the call in the layout that the chosen kernel needs."""
        while True:
            choice = self.choose(problem, wanted)
            kernel = choice.kernel
            call = prepare(kernel)
            if kernel.proven or kernel.approximate or not self._checks_first_use:
                return choice.function(call), choice
            trial = (kernel.name, _size_class(problem))
            if trial in self._checked:
                return choice.function(call), choice
            if (output := self._check(choice, call, prepare, trial)) is not None:
                return output, choice

    def _choose(self, problem: Problem, wanted: str | None) -> Choice:
        refusals: list[tuple[str, str]] = []
        operator = problem.operator
        for kernel in [self.named(operator, wanted)] if wanted else self.ranking(operator):
            reason = self._refusal(kernel, problem, by_name=bool(wanted)) or self._load(kernel)
            if reason is None:
                route = Route(operator, kernel.name, tuple(refusals))
                function = self._functions[operator, kernel.name]
                return Choice(kernel, function, route, kernel is reference.KERNELS[operator])
            refusals.append((kernel.name, reason))
        raise InputError(
            f"The {operator} kernel {wanted!r} refuses this call: {reason}. "
            "Leave the kernel unnamed to have one chosen."
        )

    def _refusal(self, kernel: Kernel, problem: Problem, by_name: bool) -> str | None:
        if kernel is reference.KERNELS[problem.operator]:
            return None
        if problem.device_type != self.backend.device_type:
            return f"the tensors are on {problem.device_type}, not {self.backend.device_type}"
        if kernel.approximate and not by_name:
            return "it is approximate, so it runs only when chosen by name"
        reason = refusal(kernel, problem, self.architecture)
        if reason or by_name or not (kernel.slower and problem.shape):
            return reason
        return kernel.slower(problem)

    def unavailable(self, kernel: Kernel) -> str | None:
        """Why the kernel takes no call at all here."""
        return wrong_architecture(kernel, self.architecture) or self._load(kernel)

    def _load(self, kernel: Kernel) -> str | None:
        key = (kernel.operator, kernel.name)
        if key not in self._functions and key not in self._faults:
            try:
                function = kernel.load()
                if kernel.limits.segments:
                    function = partial(segments.run, function, kernel.limits)
                self._functions[key] = function
            except Exception as error:
                self._faults[key] = f"it failed to load ({summarize(error)})"
        return self._faults.get(key)

    def _check(
        self, choice: Choice, call: object, prepare: Callable[[Kernel], object], trial: object
    ) -> Tensor | None:
        """The kernel's output if it equals the reference's. Otherwise retires the kernel."""
        kernel = choice.kernel
        expected = reference.JUDGES[kernel.operator](prepare(reference.KERNELS[kernel.operator]))
        try:
            output = choice.function(call)
            if not expected.isfinite().all():
                return expected  # This call can prove nothing.
            fault = difference(output, expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = f"raised {summarize(error)}"
        if fault is None:
            if expected.any():  # Nor can a warm-up on zeros.
                self._checked.add(trial)
            return output
        self._faults[kernel.operator, kernel.name] = f"{FAILED_FIRST_USE} {fault}"
        self.choose.cache_clear()
        log.warning("Kernel %s %s, and will not be used.", kernel.name, fault)
        return None


def selector_of(setup: StageSetup) -> Selector:
    """Returns a stage's kernel selector, with the methods that omni's own engines also use."""
    assert isinstance(setup.kernels, Selector)
    return setup.kernels


def tolerance(dtype: torch.dtype) -> float:
    """The relative L2 error that rounding explains."""
    return {torch.float16: 5e-3, torch.bfloat16: 3e-2}.get(dtype, 1e-4)


def difference(output: Tensor, expected: Tensor) -> str | None:
    """How an output differs from the reference's by more than rounding, if it does."""
    if (output.shape, output.dtype) != (expected.shape, expected.dtype):
        return (
            f"gave {output.dtype} {list(output.shape)} for {expected.dtype} {list(expected.shape)}"
        )
    wide = torch.promote_types(expected.dtype, torch.float32)
    gap, size = (
        torch.linalg.vector_norm(x.detach(), dtype=wide) for x in (output - expected, expected)
    )
    error = float(gap / size.clamp(min=1e-30))
    if error <= tolerance(expected.dtype):
        return None
    return f"differed from the reference (relative error {error:.1e})"


def _size_class(problem: Problem) -> Problem:
    # Kernels change path with size, but checking every length would double the cost of decoding.
    sizes = tuple(n.bit_length() if isinstance(n, int) else n for n in problem.shape)
    return problem._replace(shape=sizes)
