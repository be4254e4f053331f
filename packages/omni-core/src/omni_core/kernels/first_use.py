"""Compares a kernel with the reference on its first use.

The kernel runs on the whole, real call. The reference needs far more memory, so it computes only
some slices of a large call: those at both ends and in the middle of each dimension that is cut.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from omni_core.api import PagedAttention, VaeDecode, VaeEncode
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.kernels import reference
from omni_core.kernels.reference_decoding import erase_step
from omni_core.kernels.slices import Index, Slicing, slicing_of, with_input
from omni_core.kernels.tolerances import difference, input_rounding
from omni_core.plugin.errors import summarize

_CORNER_LATENTS = 32
_CORNER_PIXELS = 256


class TrialOutcome(NamedTuple):
    """A TrialOutcome is the result of a kernel's first call, and what that call has shown."""

    output: Tensor | None = None
    """None if the kernel is at fault."""
    fault: str = ""
    is_proof: bool = False
    """False if the call's values, all zeros or not all finite, could not have shown a fault."""


class _KernelFaultError(Exception):
    """Says what the kernel did wrong."""


def run_trial(
    operator: str, function: Callable[[Any], Tensor], call: Any, reference_call: Callable[[], Any]
) -> TrialOutcome:
    """Runs a kernel's function on a call, and judges its output.

    `reference_call` builds the whole call as the reference takes it. Running out of memory, and any
    error of the reference's, is no fault of the kernel, so it is raised.
    """
    trial = _Trial(operator, function, reference_call)
    try:
        if isinstance(call, VaeDecode | VaeEncode):
            return _run_vae_trial(trial, call)
        return trial.run(call)
    except _KernelFaultError as fault:
        return TrialOutcome(fault=str(fault))


class _Trial(NamedTuple):
    operator: str
    function: Callable[[Any], Tensor]
    reference_call: Callable[[], Any]

    def run(self, call: Any) -> TrialOutcome:
        slicing = slicing_of(call)
        outcome = None if slicing is None else self._run_in_slices(call, slicing)
        if outcome is not None:
            return outcome
        expected = self._judge(self.reference_call())
        if not _is_finite(expected):
            return TrialOutcome(expected)
        if isinstance(call, PagedAttention):
            erase_step(call)  # Otherwise a kernel that fails to write the cache would pass.
        output = self.run_kernel(call)
        self._compare(output, expected, call)
        return TrialOutcome(output, is_proof=bool(expected.any()))

    def run_kernel(self, call: Any) -> Tensor:
        with _blaming_the_kernel():
            output = self.function(call)
        if not isinstance(output, Tensor):
            raise _KernelFaultError(f"returned a {type(output).__name__}")
        return output

    def _run_in_slices(self, call: Any, slicing: Slicing) -> TrialOutcome | None:
        """Returns None if the right output is not finite, so that the call can prove nothing."""
        slices = [(index, self._judge(slicing.part(index))) for index in slicing.ends_and_middle()]
        if not all(_is_finite(expected) for _, expected in slices):
            return None
        output = self.run_kernel(call)
        leading = slicing.leading_shape
        shape = (*leading, *slices[0][1].shape[len(leading) :])
        if output.shape != shape:
            raise _KernelFaultError(f"gave {list(output.shape)} for {list(shape)}")
        if not _is_finite(output):  # That is seen anywhere, and its slice is judged too.
            index = _first_not_finite(output, slicing)
            slices.append((index, self._judge(slicing.part(index))))
            if not _is_finite(slices[-1][1]):
                return None
        for index, expected in slices:
            self._compare(output[index], expected, call)
        return TrialOutcome(output, is_proof=any(expected.any() for _, expected in slices))

    def _judge(self, call: Any) -> Tensor:
        return reference.JUDGES[self.operator](call)

    def _compare(self, output: Tensor, expected: Tensor, call: Any) -> None:
        with _blaming_the_kernel():  # Its output may be on the wrong device.
            fault = difference(output, expected, self.operator, input_rounding(call))
        if fault is not None:
            raise _KernelFaultError(fault)


@contextmanager
def _blaming_the_kernel() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _KernelFaultError(f"raised {summarize(error)}") from None


def _run_vae_trial(trial: _Trial, call: VaeDecode | VaeEncode) -> TrialOutcome:
    """Judges whole samples. If the library has no room for one, it judges a corner by itself."""
    if call.conditioning or call.input.ndim < 4:
        return trial.run(call)
    try:
        return trial.run(call)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    side = _CORNER_LATENTS if isinstance(call, VaeDecode) else _CORNER_PIXELS
    corner = with_input(call, call.input[-1:, ..., -side:, -side:])
    is_proof = trial._replace(reference_call=lambda: corner).run(corner).is_proof
    output = trial.run_kernel(call)
    return TrialOutcome(output, is_proof=is_proof and _is_finite(output))


def _is_finite(x: Tensor) -> bool:
    """Unlike `isfinite`, this makes no tensor as large as `x`. A NaN is both extremes."""
    return bool(x.amax().isfinite() & x.amin().isfinite())


def _first_not_finite(output: Tensor, slicing: Slicing) -> Index:
    return next(index for index in slicing.every_slice() if not _is_finite(output[index]))
