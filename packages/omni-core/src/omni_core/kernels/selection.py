"""Picks a kernel for each problem, and keeps the reasons why better-ranked ones refused."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from omni_core.api import (
    OPERATORS,
    Convolution,
    InputError,
    Kernel,
    Linear,
    OmniError,
    Platform,
    Problem,
    StageSetup,
)
from omni_core.api.graphs import is_capturing
from omni_core.kernels import reference, segments
from omni_core.kernels.convolution import convolution_problem
from omni_core.kernels.first_use import run_trial
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.limits import general_problem, refusal, wrong_architecture
from omni_core.kernels.linear import FUSED_FEATURES, bare_product, in_parts, linear_problem
from omni_core.kernels.vae import VaeCall, running_vae_call, vae_problem
from omni_core.plugin import Backend
from omni_core.plugin.errors import summarize, unknown
from omni_core.plugin.record import with_default_dtype

log = logging.getLogger("omni_core")

_REMEMBERED_CHOICES = 4096
_UNCHECKED = "it has yet to be checked on a call of this size, and a graph is being captured"


class Route(NamedTuple):
    """A Route records where a call went, in names only."""

    operator: str
    kernel: str | None
    """None when the call never reached kernel selection."""
    refusals: tuple[tuple[str, str], ...]
    """Kernel names and their reasons, in ranking order."""


@dataclass
class FirstUseCheck:
    """A FirstUseCheck is shared by all of one kernel's problems of one class of sizes."""

    has_passed: bool = False


@dataclass(frozen=True)
class Choice:
    """A Choice is the kernel that selection picked for a problem, loaded and ready to call."""

    kernel: Kernel
    function: Callable[[Any], Tensor]
    route: Route
    is_reference: bool
    check: FirstUseCheck


class Selector:
    """Chooses among one confirmed platform's kernels, and checks each on its first use."""

    def __init__(self, backend: Backend, platform: Platform, checks_first_use: bool = True) -> None:
        self._checks_first_use = checks_first_use
        self.backend = with_default_dtype(backend, platform.default_dtype())
        """The backend's record, with the default dtype of this device."""
        self.platform = platform
        self.architecture = platform.architecture()
        self.compiled_routes: Counter[Route] = Counter()
        """The calls that graphs made by torch.compile have made."""
        self.direct_routes: Counter[Route] = Counter()
        """The calls that stages have made through `apply`."""
        self._kernels = (*self._platform_kernels(), *reference.KERNELS.values())
        # The next three are keyed by operator and kernel name.
        self._functions: dict[tuple[str, str], Callable[[Any], Tensor]] = {}
        self._faults: dict[tuple[str, str], str] = {}  # It failed to load, or on first use.
        self._retired: dict[tuple[str, str], str] = {}  # Only those that failed on first use.
        self._checks: dict[tuple[str, Problem], FirstUseCheck] = {}
        self.choose = lru_cache(maxsize=_REMEMBERED_CHOICES)(self._choose)
        """Returns the `Choice` for a problem, given a kernel's name or None for the best."""

    def apply(self, call: Any) -> Tensor:
        """Runs a stage's call on the best kernel that takes it, and counts it."""
        if isinstance(call, Linear):
            return self.run_linear(call, lambda route: self.direct_routes.update([route]))
        if isinstance(call, Fused):
            output, choice = self.run(fused_problem(call), None, lambda kernel: call)
        elif isinstance(call, Convolution):
            problem = convolution_problem(call, general_problem("convolution", call.input))
            output, choice = self.run(problem, None, lambda kernel: call)
        elif isinstance(call, VaeCall):
            output, choice = self.run_vae(call)
        else:
            raise InputError(
                f"`apply` cannot run a {type(call).__name__}. Give it a call class of "
                "omni_core.api, such as Linear. For attention, call omni_core.attend."
            )
        self.direct_routes[choice.route] += 1
        return output

    def run(
        self, problem: Problem, wanted: str | None, prepare: Callable[[Kernel], object]
    ) -> tuple[Tensor, Choice]:
        """Runs a call on the kernel named `wanted`, or else on the best one.

        `prepare` builds the call in the layout that the chosen kernel needs. A kernel that fails
        its first use is retired, and the next one runs.
        """
        while True:
            choice = self.choose(problem, wanted)
            if choice.check.has_passed:
                return choice.function(prepare(choice.kernel)), choice
            if is_capturing(problem.device_type):  # A check would wait, and join the graph.
                choice = self._in_place_of_unchecked(choice, by_name=bool(wanted))
                return choice.function(prepare(choice.kernel)), choice
            output = self._run_trial(choice, prepare)
            if output is not None:
                return output, choice

    def run_linear(self, call: Linear, count: Callable[[Route], None]) -> Tensor:
        """Runs a `Linear`, in several parts if its product's kernel does not take all of it.

        `count` is given the route of each call that is made.
        """

        def run_part(part: Linear, problem: Problem | None = None) -> Tensor:
            output, choice = self.run(problem or linear_problem(part), None, lambda kernel: part)
            count(choice.route)
            return output

        problem = linear_problem(call)
        if problem.features & FUSED_FEATURES and self.choose(problem, None).is_reference:
            choice = self.choose(linear_problem(bare_product(call)), None)
            if not choice.is_reference:
                fusable = choice.kernel.limits.features
                takes_all = (problem.features & FUSED_FEATURES).issubset(fusable)
                # A kernel that declares them all has refused the call for some other reason.
                return in_parts(call, () if takes_all else fusable, run_part)
        return run_part(call, problem)

    def run_vae(self, call: VaeCall) -> tuple[Tensor, Choice]:
        """Runs a VAE call on the best kernel that takes it."""
        with running_vae_call():
            return self.run(vae_problem(call), None, lambda kernel: call)

    def retired(self) -> dict[str, str]:
        """Returns the kernels that raised or were wrong on first use, with what went wrong."""
        faults = self._retired.copy()  # Health checks read this while other threads run kernels.
        return {name: fault for (_, name), fault in faults.items()}

    def ranking(self, operator: str) -> list[Kernel]:
        """Returns an operator's kernels in the order in which they are tried, reference last."""
        return [kernel for kernel in self._kernels if kernel.operator == operator]

    def named(self, operator: str, name: str) -> Kernel:
        """Returns the kernel of that name, or raises an error that lists the operator's kernels."""
        kernels = {kernel.name: kernel for kernel in self.ranking(operator)}
        if name not in kernels:
            raise unknown(f"{operator} kernel for platform {self.backend.name!r}:", name, kernels)
        return kernels[name]

    def unavailable(self, kernel: Kernel) -> str | None:
        """Returns why a kernel takes no call at all here, or None if it may take some."""
        return wrong_architecture(kernel, self.architecture) or self._load(kernel)

    def _platform_kernels(self) -> list[Kernel]:
        """Returns the platform's kernels, with those that `kernel_order` names first."""
        kernels = list(self.platform.kernels())
        for kernel in kernels:
            if kernel.operator not in OPERATORS:
                raise OmniError(
                    f"The kernel {kernel.name!r} has an unknown operator, {kernel.operator!r}. "
                    f"The operators are {', '.join(OPERATORS)}."
                )
        defaults = self.backend.defaults
        order = defaults.get(f"kernel_order.{self.architecture}") or defaults.get("kernel_order")
        names: Any = order.value if order else ()
        positions = {name: index for index, name in enumerate(names)}
        return sorted(kernels, key=lambda kernel: positions.get(kernel.name, len(positions)))

    def _choose(self, problem: Problem, wanted: str | None) -> Choice:
        refusals: list[tuple[str, str]] = []
        operator = problem.operator
        candidates = [self.named(operator, wanted)] if wanted else self.ranking(operator)
        if problem.prefers_invariance:
            candidates.sort(key=lambda kernel: not kernel.limits.batch_invariant)
        for kernel in candidates:
            reason = self._refusal(kernel, problem, by_name=bool(wanted)) or self._load(kernel)
            if reason is None:
                route = Route(operator, kernel.name, tuple(refusals))
                function = self._functions[operator, kernel.name]
                is_reference = kernel is reference.KERNELS[operator]
                return Choice(kernel, function, route, is_reference, self._check(kernel, problem))
            refusals.append((kernel.name, reason))
        # The reference takes every call, so only a kernel that was asked for by name ends here.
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
        is_preferred = by_name or (problem.prefers_invariance and kernel.limits.batch_invariant)
        if not reason and not is_preferred and kernel.slower and problem.shape:
            return kernel.slower(problem)
        return reason

    def _load(self, kernel: Kernel) -> str | None:
        """Loads a kernel's function once. Returns why it cannot be used, if it cannot."""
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

    def _check(self, kernel: Kernel, problem: Problem) -> FirstUseCheck:
        if kernel.proven or kernel.approximate or not self._checks_first_use:
            return FirstUseCheck(has_passed=True)
        return self._checks.setdefault((kernel.name, _size_class(problem)), FirstUseCheck())

    def _in_place_of_unchecked(self, choice: Choice, by_name: bool) -> Choice:
        """Returns the reference, for a call on which the chosen kernel cannot be checked."""
        name, operator = choice.kernel.name, choice.kernel.operator
        if by_name:
            raise InputError(
                f"The {operator} kernel {name!r} cannot run: {_UNCHECKED}. "
                "Run the same call once before capturing it, on values that are not all zero."
            )
        kernel = reference.KERNELS[operator]
        route = Route(operator, kernel.name, (*choice.route.refusals, (name, _UNCHECKED)))
        return Choice(kernel, kernel.load(), route, True, FirstUseCheck(has_passed=True))

    def _run_trial(self, choice: Choice, prepare: Callable[[Kernel], object]) -> Tensor | None:
        """Returns the kernel's output if it equals the reference's. Otherwise retires it."""
        kernel = choice.kernel
        reference_call = partial(prepare, reference.KERNELS[kernel.operator])
        outcome = run_trial(kernel.operator, choice.function, prepare(kernel), reference_call)
        if outcome.output is None:
            self._retire(kernel, outcome.fault)
        elif outcome.is_proof:
            choice.check.has_passed = True
        return outcome.output

    def _retire(self, kernel: Kernel, fault: str) -> None:
        key = (kernel.operator, kernel.name)
        self._faults[key] = self._retired[key] = f"on first use it {fault}"
        self.choose.cache_clear()
        log.warning("Kernel %s %s, and will not be used.", kernel.name, fault)


def selector_of(setup: StageSetup) -> Selector:
    """Returns a stage's kernel selector, with the methods that omni's own engines also use."""
    assert isinstance(setup.kernels, Selector)
    return setup.kernels


def _size_class(problem: Problem) -> Problem:
    """Rounds a problem's sizes to powers of two. Each such class gets one first-use check.

    Kernels change path with size, but checking every length would double the cost of decoding.
    """
    sizes = tuple(n.bit_length() if isinstance(n, int) else n for n in problem.shape or ())
    return problem._replace(shape=sizes, context=problem.context.bit_length())
