"""On a device, the reference for experts has three ways, of which only a prefill's waits."""

from dataclasses import fields

import pytest
import torch
from torch.nn.functional import silu

from omni_core.api import Experts
from omni_core.kernels.reference_experts import experts

pytestmark = pytest.mark.simulated

EXPERTS, CHOICES, WIDTH, INNER = 32, 2, 24, 40


def draw(tokens):
    """Returns a call whose last expert is never chosen, and holds NaN."""
    weights, chosen = torch.rand(tokens, EXPERTS - 1).topk(CHOICES)
    call = Experts(
        input=torch.randn(tokens, WIDTH),
        gate_and_up=torch.randn(EXPERTS, 2 * INNER, WIDTH) / 5,
        down=torch.randn(EXPERTS, WIDTH, INNER) / 5,
        chosen=chosen,
        weights=weights,
        residual=torch.randn(tokens, WIDTH),
    )
    call.gate_and_up[-1] = call.down[-1] = torch.nan
    return call


def by_definition(call):
    output = call.residual.clone()
    for token, x in enumerate(call.input):
        for expert, weight in zip(call.chosen[token], call.weights[token], strict=True):
            gate, up = (call.gate_and_up[expert] @ x).chunk(2)
            output[token] += weight * (call.down[expert] @ (silu(gate) * up))
    return output


def run(simulated, call):
    tensors = {field.name: getattr(call, field.name).to(simulated.device) for field in fields(call)}
    held = simulated.used
    with simulated.counting() as counts:
        output = experts(Experts(**tensors))
    return output.cpu(), counts, counts.peak - held


@pytest.mark.parametrize(("tokens", "waits"), [(1, 0), (8, 0), (9, 0), (256, 0), (257, 1)])
def test_each_way_gives_the_definition_and_a_decode_step_never_waits(simulated, tokens, waits):
    call = draw(tokens)
    output, counts, _ = run(simulated, call)
    torch.testing.assert_close(output, by_definition(call), atol=1e-4, rtol=1e-4)
    assert counts.waits.total() == waits
    assert waits or counts.launches.total() < EXPERTS


def test_one_token_copies_only_the_matrices_of_its_experts(simulated):
    call = draw(1)
    _, _, scratch = run(simulated, call)
    assert call.gate_and_up[:CHOICES].nbytes <= scratch < call.gate_and_up[: 2 * CHOICES].nbytes
