"""Runs the operators of one call to a fused block, and counts them."""

from dataclasses import replace

import torch
from torch import Tensor

from omni_core.api import Convolution, GroupNorm, GroupNormSilu, Linear, Problem
from omni_core.integrations.patch import Patch
from omni_core.kernels import custom_ops
from omni_core.kernels.convolution import convolution_problem
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.limits import autocast_dtype, general_problem
from omni_core.kernels.selection import Choice
from omni_core.vae.statistics import NORMALIZER


class OperatorRunner:
    """Chooses and runs a kernel for each operator that a block calls on one input, `x`."""

    __slots__ = ("input_problem", "patch", "selector")

    def __init__(self, patch: Patch, x: Tensor) -> None:
        weight = next(patch.module.parameters(), None) if torch.is_grad_enabled() else None
        self.patch = patch
        self.input_problem = general_problem("convolution", x, weight)
        """What all of the block's calls have in common: the device, the dtype and the features."""
        self.selector = patch.routing.selector(x)

    def serves(self, operator: str) -> bool:
        """Returns whether an operator has a kernel that could take such an input."""
        return not self._choose(operator).is_reference

    def serves_any(self, operators: tuple[str, ...]) -> bool:
        """Returns whether any of these operators has a kernel that could take such an input.

        If none has, it records the kernels' refusals for `explain`.
        """
        for operator in operators:
            if not self._choose(operator).is_reference:
                return True
        for operator in operators:
            route = self._choose(operator).route
            # Convolutions are always listed, and the others only if a kernel refused them.
            if route.refusals or operator == "convolution":
                self.patch.count(route)
        return False

    def leaves_to_torch(self, call: Convolution) -> bool:
        """Returns whether every kernel refuses the call. If so, it is counted as torch's."""
        choice = self.selector.choose(self._problem_of(call), None)
        if choice.is_reference:
            self.patch.count(choice.route)
        return choice.is_reference

    def convolve(self, call: Convolution) -> Tensor:
        """Runs a convolution, with whatever is fused into it. It may change the call."""
        if type(call.norm) is GroupNorm:
            normalize = NORMALIZER.get()
            if normalize is not None:  # A VAE's tile is normalized as part of the whole picture.
                call = replace(call, input=normalize(call.input, call.norm), norm=None)
        problem = self._problem_of(call)
        choice = self.selector.choose(problem, None)
        if not choice.is_reference:
            output, choice = self.selector.run(problem, None, lambda kernel: call)
            self.patch.count(choice.route)
            return output
        if type(call.norm) is GroupNorm and call.silu and self.serves("group_norm_silu"):
            # torch would convolve, but a kernel can still do the norm and the activation.
            x = call.input
            call.input = self.apply(GroupNormSilu(input=x, norm=call.norm, dtype=autocast_dtype(x)))
            call.norm, call.silu = None, False
            return self.convolve(call)
        self.patch.count(choice.route)
        return choice.function(call)

    def apply(self, call: Fused) -> Tensor:
        """Runs one of the small fused operators, such as RoPE or SwiGLU."""
        output, choice = self.selector.run(fused_problem(call), None, lambda kernel: call)
        self.patch.count(choice.route)
        return output

    def linear(self, call: Linear) -> Tensor:
        """Runs a linear layer, with whatever is fused into it."""
        return self.selector.run_linear(call, self.patch.count)

    def _problem_of(self, call: Convolution) -> Problem:
        """Describes a convolution, and leaves out its details if no kernel could take any."""
        problem = self.input_problem
        if self.selector.choose(problem, None).is_reference:
            return problem
        return convolution_problem(call, problem)

    def _choose(self, operator: str) -> Choice:
        """Chooses a kernel by the block's input alone, before any call has been described."""
        problem = self.input_problem
        if operator != "convolution":
            features = problem.features - {"autocast", "mixed_dtypes"}
            problem = Problem(operator, problem.device_type, problem.dtype, features, None)
        return self.selector.choose(problem, None)


class CompiledOperatorRunner(OperatorRunner):
    """Stands in while torch.compile traces a block, and puts each convolution in the graph."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch

    def serves(self, operator: str) -> bool:
        return operator == "convolution"

    def leaves_to_torch(self, call: Convolution) -> bool:
        return False

    def convolve(self, call: Convolution) -> Tensor:
        return custom_ops.convolution(call, self.patch.routing.platform)
