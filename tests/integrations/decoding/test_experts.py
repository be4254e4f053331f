"""A mixture of experts equals transformers' own block, and takes long prompts in pieces."""

from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen2MoeConfig, Qwen3MoeConfig
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from omni_core.api import Experts
from omni_core.integrations.decoding.division import Division
from omni_core.integrations.decoding.experts import Mixture
from omni_core.kernels.fused import fused_problem
from omni_core.kernels.platforms import open_platform

SIZES = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 6, "num_experts_per_tok": 2}


@pytest.mark.parametrize("has_shared_expert", [False, True])
@pytest.mark.parametrize("pieces", [[1], [4096, 3]])
def test_it_equals_the_stock_block_with_its_norm_and_residual(has_shared_expert, pieces):
    if has_shared_expert:
        block = Qwen2MoeSparseMoeBlock(Qwen2MoeConfig(shared_expert_intermediate_size=24, **SIZES))
    else:
        block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(norm_topk_prob=True, **SIZES))
    for weight in block.requires_grad_(False).parameters():
        weight.normal_(std=0.3)
    norm, selector, calls = torch.nn.RMSNorm(16), open_platform("reference"), []

    def apply(call, variant=None):
        calls.append(call)
        return selector.apply(call)

    decoder = SimpleNamespace(selector=selector, apply=apply, normalize=lambda norm, x: norm(x))
    decoder.division, decoder.problem_of, decoder.adapters = Division(), fused_problem, None
    x = torch.randn(sum(pieces), 16)
    torch.testing.assert_close(Mixture(block, norm)(decoder, x), x + block(norm(x)[None])[0])
    assert [len(call.input) for call in calls if isinstance(call, Experts)] == pieces
