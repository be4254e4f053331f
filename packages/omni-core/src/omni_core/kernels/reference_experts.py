"""The reference kernel for a mixture of experts.

torch has no portable product whose matrix the device chooses. So this has three ways to compute
each token's experts, all of which return [tokens, choices, width].
"""

from collections import Counter

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import Experts

_DECODE_TOKENS = 256
"""Up to this many tokens may be a decode step, which must not wait for the device."""


def experts(call: Experts) -> Tensor:
    """Runs each token's experts, and adds up their weighted outputs."""
    if call.input.is_cpu or len(call.input) > _DECODE_TOKENS:
        outputs = _grouped_by_expert(call)
    elif 2 * call.chosen.numel() <= len(call.down):
        outputs = _with_gathered_matrices(call)
    else:
        outputs = _with_every_expert(call)
    mixed = (outputs * call.weights[..., None]).sum(1).to(call.input.dtype)
    return mixed if call.residual is None else mixed + call.residual


def _grouped_by_expert(call: Experts) -> Tensor:
    """Reads the choices on the host, once, and then multiplies by each chosen expert in place."""
    tokens, choices = call.chosen.shape
    sorted_experts, order = call.chosen.flatten().sort()
    counts = Counter(sorted_experts.tolist())

    def multiply(rows: Tensor, matrices: Tensor) -> Tensor:
        groups = zip(counts, rows.split_with_sizes(list(counts.values())), strict=True)
        return torch.cat([functional.linear(group, matrices[expert]) for expert, group in groups])

    rows = call.input.index_select(0, order // choices)
    outputs = multiply(_swiglu(multiply(rows, call.gate_and_up)), call.down)
    return torch.empty_like(outputs).index_copy_(0, order, outputs).view(tokens, choices, -1)


def _with_gathered_matrices(call: Experts) -> Tensor:
    """Copies the matrices of each choice, which suits a few tokens among many experts."""
    inner = _swiglu(call.input[:, None, None] @ call.gate_and_up[call.chosen].mT)
    return (inner @ call.down[call.chosen].mT)[:, :, 0]


def _with_every_expert(call: Experts) -> Tensor:
    """Runs all the experts on all the tokens. With many choices, that reads less than a copy."""
    tokens, width = call.input.shape
    projected = functional.linear(call.input, call.gate_and_up.flatten(0, 1))
    inner = _swiglu(projected.view(tokens, len(call.down), -1))
    outputs = (inner.transpose(0, 1) @ call.down.mT).transpose(0, 1)
    return outputs.gather(1, call.chosen[..., None].expand(-1, -1, width))


def _swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up
