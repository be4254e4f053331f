"""The fused decoder runs a model whose layers are in different formats, alike in any batch."""

import copy

import pytest
import torch
import transformers

from omni_core.api import GgufFormat, Int8Format
from omni_core.integrations.decoding.fused_decoder import FusedDecoder
from omni_core.integrations.decoding.rope_tables import RopeTables
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.integrations.explain import kernel_calls
from omni_core.kernels.platforms import open_platform
from omni_core.testing.linear_cases import random_weight
from omni_core.weights.quantized.layers import QuantizedLinear, repack_layers

PROMPT = list(range(3, 43))
# Layers of one shape get different formats, so a choice of kernel that ignored them would fail.
FORMATS = {
    "0.self_attn.q_proj": GgufFormat("Q4_K"),
    "0.self_attn.k_proj": GgufFormat("Q4_K"),
    "0.self_attn.v_proj": GgufFormat("Q6_K"),
    "0.self_attn.o_proj": GgufFormat("Q8_0"),
    "0.mlp.gate_proj": GgufFormat("Q4_0"),
    "0.mlp.up_proj": GgufFormat("Q4_0"),
    "0.mlp.down_proj": Int8Format(),
    "1.self_attn.q_proj": Int8Format(),
    "1.self_attn.o_proj": Int8Format(),
    "1.mlp.gate_proj": Int8Format(),
    "1.mlp.up_proj": Int8Format(),
}


@pytest.fixture(scope="module")
def models():
    """Returns a model with quantized layers, and a stock one with their dequantized values."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    stock = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    quantized = copy.deepcopy(stock)
    for path, weight_format in FORMATS.items():
        weight = random_weight(weight_format, 256, 256)
        stock.model.layers.get_submodule(path).weight.copy_(weight.dequantize())
        quantized.model.layers.set_submodule(path, QuantizedLinear(weight, None, torch.float32))
    repack_layers(quantized, open_platform("cpu").platform)
    return quantized, stock


def last_logits(decoder, *steps):
    for chunks in steps:
        logits = decoder(decoder.step_of(chunks))
    return logits[0].clone()


@pytest.fixture
def decoder(models):
    decoder = FusedDecoder(models[0], open_platform("cpu"), torch.float32, replays=True)
    decoder.allocate(8)
    return decoder


def test_each_format_runs_on_a_kernel_that_reads_it(models, decoder):
    logits = last_logits(decoder, [SequenceChunk(PROMPT, 0, [0, 1, 2], True)])
    expected = models[1](torch.tensor([PROMPT])).logits[0, -1]
    assert (logits - expected).norm() < 0.05 * expected.norm()
    assert "reference" not in kernel_calls(models[0])


def test_logits_are_the_same_in_pieces_in_a_batch_and_in_a_replay(models, decoder):
    blocks = [0, 1, 2]
    whole = last_logits(decoder, [SequenceChunk(PROMPT, 0, blocks, True)])
    steps = [
        [SequenceChunk(PROMPT[:7], 0, blocks, False)],
        [SequenceChunk(PROMPT[7:38], 7, blocks, False), SequenceChunk([9] * 20, 0, [3, 4], True)],
        [SequenceChunk(PROMPT[38:39], 38, blocks, True), SequenceChunk([9], 20, [3, 4], True)],
        [SequenceChunk(PROMPT[39:], 39, blocks, True), SequenceChunk([9], 21, [3, 4], True)],
    ]
    assert torch.equal(last_logits(decoder, *steps), whole)
    assert kernel_calls(models[0])["replayed"] == 1


def test_rope_tables_grow_to_hold_the_models_own_values(models, decoder):
    rotary_embedding = models[1].model.rotary_emb
    tables, x = RopeTables(rotary_embedding), torch.zeros(1)
    for start in (0, 1022, 3000, 5):
        step = decoder.step_of([SequenceChunk([1] * 4, start, [0] * 200, True)])
        expected = torch.cat(rotary_embedding(x, step.positions[None]))
        torch.testing.assert_close(torch.stack(tables(x, step)), expected)
