"""Checks a kernel against float64, on seeded cases drawn from its declared limits."""

import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits
from omni_core.kernels.limits import refusal
from omni_core.kernels.selection import Choice
from omni_core.kernels.tolerances import input_rounding, tolerance
from omni_core.testing import attention_cases, block_sparse_cases, operator_cases, paged_cases, vae
from omni_core.testing.case import Draw, KernelCase, Scenario
from omni_core.testing.subject import Subject, UnavailableError, expect, failing_as

_ATTEMPTS = 12  # A kernel may decline a draw for reasons that its limits cannot express.
_UNTESTED_FEATURES = {"gradients", "autocast", "tracing", "mixed_dtypes", "conditioning", "hooks"}
_AUTOMATIC_LIMITS = Limits(
    dtypes=(), features={"grouped_heads"}, max_head_dim=512, head_dim_multiple=8
)
"""The limits within which cases are drawn when no kernel is named."""
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_APPROXIMATE_TOLERANCE = 0.2

_DrawCase = Callable[[int], tuple[KernelCase, list[Tensor]]]
"""Takes a seed for the values, and returns a case of fixed shapes with its inputs."""


def check(operator: str, name: str | None, subject: Subject) -> str:
    """Checks the named kernel or, with no name, whichever kernels selection picks."""
    kernel = None
    limits, dtypes = _AUTOMATIC_LIMITS, [subject.dtype]
    if name is not None:
        kernel = subject.selector.named(operator, name)
        if reason := subject.selector.unavailable(kernel):
            raise UnavailableError(reason)
        limits = kernel.limits
        dtypes = [dtype for dtype in _DTYPES if dtype in limits.dtypes]
        expect(dtypes, f"it declares none of the dtypes that can be checked, {_DTYPES}")

    covered: set[torch.dtype | str] = set()  # The dtypes and features that some case has had.
    kernels_run = []
    for index, scenario in enumerate(_scenarios(operator)):
        scenario_dtypes = dtypes
        if scenario.is_slow:  # The slow scenarios take the dtypes in turn.
            scenario_dtypes = [dtypes[index % len(dtypes)]]
        for dtype in scenario_dtypes:
            draw_case = _accepted_draw(scenario, kernel, limits, dtype, subject)
            if draw_case is None:
                continue
            problem = draw_case(0)[0].problem()
            features = ", ".join(sorted(problem.features)) or "no features"
            with failing_as(f"{scenario.title} ({dtype}, {tuple(problem.shape)}, {features})"):
                kernels_run.append(_run_case(subject, name, draw_case, not scenario.is_slow))
            covered |= {dtype, *problem.features}

    if not kernels_run and operator in vae.OPERATORS:
        raise UnavailableError(f"it takes none of the tiny VAEs: {', '.join(vae.tiny_vaes())}")
    missed = {*limits.dtypes, *limits.features} - covered - _UNTESTED_FEATURES
    expect(kernels_run and not missed, f"it declined every case with {sorted(map(str, missed))}")
    if kernel is not None:
        return f"{len(kernels_run)} cases"
    subject.require_exercised(kernels_run)
    return f"{len(kernels_run)} cases on {', '.join(sorted(set(kernels_run)))}"


def _scenarios(operator: str) -> Sequence[Scenario]:
    if operator == "attention":
        return attention_cases.SCENARIOS
    if operator == "block_sparse_attention":
        return block_sparse_cases.SCENARIOS
    if operator == "paged_attention":
        return paged_cases.SCENARIOS
    if operator in vae.OPERATORS:
        return vae.scenarios(operator)
    return operator_cases.SCENARIOS[operator]


def _accepted_draw(
    scenario: Scenario, kernel: Kernel | None, limits: Limits, dtype: torch.dtype, subject: Subject
) -> _DrawCase | None:
    """Returns a draw of the scenario that the kernel takes, or None if it declines them all."""

    def draw_case(shapes_seed: str, values_seed: int) -> tuple[KernelCase, list[Tensor]]:
        torch.default_generator.manual_seed(values_seed)
        draw = Draw(
            random.Random(shapes_seed), limits, dtype, subject.device, subject.selector.platform
        )
        return scenario.make(draw), draw.inputs

    for attempt in range(_ATTEMPTS):
        candidate = partial(draw_case, f"{scenario.title} {dtype} {attempt}")
        case, _ = candidate(0)
        if kernel is None or not refusal(kernel, case.problem(), subject.selector.architecture):
            return candidate
    return None


def _run_case(subject: Subject, name: str | None, draw_case: _DrawCase, twice: bool) -> str:
    """Checks one case, and returns the name of the kernel that ran it."""
    case, inputs = draw_case(0)
    inputs_before = [tensor.clone() for tensor in inputs]
    exact, dtype = case.expected()
    output, choice = case.run(subject.selector, name)
    expect(name in (None, choice.route.kernel), f"{choice.route.kernel} ran in its place")
    form = (output.shape, output.dtype, output.device.type)
    expect(form == (exact.shape, dtype, subject.device.type), f"its output is {form}")
    first_output = output.to("cpu", copy=True)
    _compare_rows(first_output, exact, _allowed_error(choice, case, dtype, inputs))
    expect(all(map(_same, inputs, inputs_before)), "it changed an input")
    if twice:  # This catches an output that shares memory with an input, or with the next output.
        later_case, later_inputs = draw_case(1)
        later_case.run(subject.selector, name)
        for tensor in (*inputs, *later_inputs):
            tensor.zero_()
        survived = _same(output.cpu(), first_output)
        expect(survived, "its output did not outlive a later call and its inputs")
    return choice.kernel.name


def _allowed_error(
    choice: Choice, case: KernelCase, output_dtype: torch.dtype, inputs: Sequence[Tensor]
) -> float:
    kernel = choice.kernel
    if kernel.approximate:
        return _APPROXIMATE_TOLERANCE
    if kernel.operator == "linear":  # A bfloat16 weight is widened exactly, so it adds no error.
        return tolerance(output_dtype) + input_rounding(getattr(case, "call", None))
    dtypes = [output_dtype, *(tensor.dtype for tensor in inputs)]
    return max(tolerance(dtype, kernel.operator) for dtype in dtypes)


def _compare_rows(output: Tensor, exact: Tensor, limit: float) -> None:
    """Compares row by row, since one wrong row among thousands would vanish in an average."""
    expect(output.isfinite().all(), "its output has a NaN or an infinity")
    row_norms = exact.norm(dim=-1)
    expect(not output[row_norms == 0].any(), "a row that should be zero is not")
    # A small row is measured against a typical one, whose rounding it shares.
    typical_norm = float(row_norms.square().mean().sqrt()) + 1e-30
    errors = (output.double() - exact).norm(dim=-1) / row_norms.clamp(min=typical_norm)
    worst = float(errors.max())
    expect(worst <= limit, f"a row's relative error is {worst:.1e}, over {limit:.0e}")


def _same(one: Tensor, other: Tensor) -> bool:
    """Returns whether two tensors are equal, counting a NaN as equal to a NaN."""
    return bool(((one == other) | (one.isnan() & other.isnan())).all())
