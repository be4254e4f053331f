"""The feed-forward layer of a mixture of experts. Autocast has no effect on it."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor


@dataclass(slots=True, kw_only=True)
class Experts:
    """An Experts call sends each token through the experts that a router has chosen for it.

    An expert computes (silu(x @ gate.T) * (x @ up.T)) @ down.T. The output is the weighted sum of
    a token's experts, plus `residual`. What an expert holds never affects a token that did not
    choose it.

    A problem's shape is (tokens, width, inner width, experts, choices). The experts' matrices are
    contiguous, and the other tensors may have any strides. A decode step that calls this may be
    captured as a graph, so a kernel that reads `chosen` on the host is not `capturable`.
    """

    operator: ClassVar[str] = "experts"
    input: Tensor
    """[tokens, width], as are `residual` and the output."""
    gate_and_up: Tensor
    """[experts, 2 * inner width, width]. Each expert's gate comes first."""
    down: Tensor
    """[experts, width, inner width]"""
    chosen: Tensor
    """[tokens, choices] of int64: the indices of each token's experts."""
    weights: Tensor
    """[tokens, choices]: what the output of each of those is multiplied by."""
    residual: Tensor | None = None
