"""Checks a kernel against float64, on seeded cases drawn from its declared limits."""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits
from omni_core.config.settings import resolve
from omni_core.kernels.limits import refusal
from omni_core.kernels.selection import tolerance
from omni_core.plugin.errors import summarize
from omni_core.testing import attention_cases, operator_cases
from omni_core.testing.case import Case, Draw
from omni_core.testing.subject import Subject, UnavailableError, expect

_SCENARIOS = {"attention": attention_cases.SCENARIOS, **operator_cases.SCENARIOS}
_ATTEMPTS = 12  # A kernel may decline a draw for reasons that its limits cannot express.
_UNTESTED = {"gradients", "autocast", "tracing", "mixed_dtypes"}
_ANYTHING = Limits(dtypes=(), features={"grouped_heads"}, max_head_dim=512, head_dim_multiple=8)

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_APPROXIMATE_TOLERANCE = 0.2


def check(operator: str, name: str | None, subject: Subject) -> str:
    """With no name, whichever kernels are selected are checked."""
    selector = subject.selector
    kernel = None if name is None else selector.named(operator, name)
    if kernel and (reason := selector.unavailable(kernel)):
        raise UnavailableError(reason)
    usual = getattr(torch, resolve({}, subject.record.defaults).dtype)
    limits = kernel.limits if kernel else _ANYTHING
    dtypes = [d for d in _DTYPES if d in limits.dtypes] if kernel else [usual]
    covered: set[object] = set()
    ran, cases = set(), 0
    for index, (title, make) in enumerate(_SCENARIOS[operator]):
        long = title.startswith("long")  # These take turns, to keep the suite quick.
        for dtype in [dtypes[index % len(dtypes)]] if long and dtypes else dtypes:
            for attempt in range(_ATTEMPTS):
                seed = f"{title} {dtype} {attempt}"
                draw = partial(_draw, make, seed, limits, dtype, subject.device)
                problem = draw(0)[0].problem()
                if kernel and refusal(kernel, problem, selector.architecture):
                    continue
                try:
                    ran.add(_try(subject, kernel, draw, twice=not long))
                except Exception as error:
                    what = str(error) if type(error) is AssertionError else summarize(error)
                    shape = tuple(problem.shape)
                    needs = ", ".join(sorted(problem.features)) or "no features"
                    raise AssertionError(f"{title} ({dtype}, {shape}, {needs}): {what}") from error
                covered |= {dtype, *problem.features}
                cases += 1
                break
    missed = {*limits.dtypes, *limits.features} - covered - _UNTESTED
    expect(cases and not missed, f"it declined every case with {sorted(map(str, missed))}")
    return f"{cases} cases" + ("" if kernel else f" on {', '.join(sorted(ran))}")


def _draw(
    make: Callable[[Draw], Case],
    seed: str,
    limits: Limits,
    dtype: torch.dtype,
    device: torch.device,
    values: int,
) -> tuple[Case, list[Tensor]]:
    torch.default_generator.manual_seed(values)
    draw = Draw(random.Random(seed), limits, dtype, device, [])
    return make(draw), draw.tensors


def _try(
    subject: Subject,
    kernel: Kernel | None,
    draw: Callable[[int], tuple[Case, list[Tensor]]],
    twice: bool,
) -> str:
    case, inputs = draw(0)
    before = [tensor.clone() for tensor in inputs]
    exact, dtype = case.expected()
    name = kernel.name if kernel else None
    output, choice = case.run(subject.selector, name)
    expect(name in (None, choice.route.kernel), f"{choice.route.kernel} ran in its place")
    found = (output.shape, output.dtype, output.device.type)
    expect(found == (exact.shape, dtype, subject.device.type), f"its output is {found}")
    first = output.to("cpu", copy=True)
    limit = max(map(tolerance, (dtype, *(tensor.dtype for tensor in inputs))))
    if choice.kernel.operator == "linear":  # A narrow weight is widened exactly.
        limit = tolerance(dtype)
    _compare(first, exact, _APPROXIMATE_TOLERANCE if choice.kernel.approximate else limit)
    expect(all(map(_same, inputs, before)), "it changed an input")
    if twice:
        other, others = draw(1)
        other.run(subject.selector, name)
        for tensor in (*inputs, *others):
            tensor.zero_()
        expect(_same(output.cpu(), first), "its output did not outlive a later call and its inputs")
    return choice.kernel.name


def _compare(output: Tensor, exact: Tensor, limit: float) -> None:
    """Row by row, since one wrong row among thousands would vanish in an average."""
    expect(output.isfinite().all(), "its output has a NaN or an infinity")
    sizes = exact.norm(dim=-1)
    expect(not output[sizes == 0].any(), "a row that should be zero is not")
    errors = (output.double() - exact).norm(dim=-1)
    worst = float((errors / sizes.clamp(min=float(sizes.square().mean().sqrt()) + 1e-30)).max())
    expect(worst <= limit, f"a row's relative error is {worst:.1e}, over {limit:.0e}")


def _same(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | (one.isnan() & other.isnan())).all())
