"""Optimized transformers models, and other callers of torch's attention."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional

from omni_core import explain, optimize
from omni_core.api import InputError
from support import error
from support.routes import calls_besides_linear

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "grouped heads": ("llama", GROUPED, "sdpa"),
    "sliding window": ("mistral", GROUPED | {"sliding_window": 5}, "sdpa"),
    "softcap": ("gemma2", GROUPED | {"attn_logit_softcapping": 0.5}, "eager"),
    "encoder": ("bert", SMALL, "sdpa"),
    "position bias": ("t5", {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2}, None),
    "own attention": ("falcon", SMALL, "sdpa"),
}


def build(family):
    model_type, sizes, implementation = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
    return model.encoder if model_type == "t5" else model


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_stock(family, padding):
    stock = build(family)
    fast = optimize(copy.deepcopy(stock))
    tokens, keep = torch.randint(1, 50, (2, 24)), torch.ones(2, 24, dtype=torch.bool)
    keep[1, {"none": slice(0), "left": slice(6), "right": slice(18, None)}[padding]] = False
    expected, output = (
        model(tokens, attention_mask=keep.long()).last_hidden_state[keep] for model in (stock, fast)
    )
    assert error(output, expected) < 1e-5
    calls = calls_besides_linear(fast)
    assert calls.total() == 2
    if padding == "none" and family in ("grouped heads", "encoder"):
        assert calls == {"cpu.attention": 2}
    if family == "softcap":
        assert "does not call scaled_dot_product_attention" in explain(fast)


def test_a_model_that_shares_the_config_is_unharmed():
    first = build("grouped heads")
    second = transformers.AutoModel.from_config(first.config).eval()
    tokens, keep = torch.randint(1, 50, (1, 24)), torch.arange(24)[None] > 5
    expected = second(tokens, attention_mask=keep).last_hidden_state
    optimize(first)
    assert torch.equal(second(tokens, attention_mask=keep).last_hidden_state, expected)


def test_a_second_optimize_routes_a_model_that_was_switched_back():
    model = optimize(build("grouped heads"))
    model.set_attn_implementation("sdpa")
    optimize(model)(torch.ones(1, 20).long())
    assert calls_besides_linear(model) == {"cpu.attention": 2}


def test_a_saved_model_does_not_mention_us(tmp_path):
    optimize(build("grouped heads")).save_pretrained(tmp_path)
    assert "omni" not in (tmp_path / "config.json").read_text()


def test_a_named_kernel_is_not_dropped_by_an_eager_model():
    with pytest.raises(InputError, match="cannot use the attention kernel"):
        optimize(build("softcap"), attention="cpu.attention")(torch.ones(1, 20).long())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_real_weights_give_the_same_greedy_tokens(cache):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The quick brown fox jumps over the lazy dog, and then it runs all the way home to",
        return_tensors="pt",
    )
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    expected = model.generate(**prompt, **options)
    assert torch.equal(optimize(model).generate(**prompt, **options), expected)
    assert calls_besides_linear(model) == {"cpu.attention": 30, "reference": 150}


class BareAttention(torch.nn.Module):
    def forward(self, *arguments, **options):
        return functional.scaled_dot_product_attention(*arguments, **options)


@pytest.mark.parametrize(
    ("query", "key", "options", "route"),
    [
        ((1, 2, 20, 8), (1, 2, 30, 8), {"is_causal": True}, "cpu.attention"),
        ((1, 2, 30, 8), (1, 2, 20, 8), {"is_causal": True}, "not routed"),
        ((1, 4, 20, 8), (1, 2, 20, 8), {"enable_gqa": True, "scale": 0.7}, "cpu.attention"),
        ((1, 2, 20, 8), (1, 2, 20, 8), {"attn_mask": torch.arange(20)[None] > 4}, "cpu.attention"),
        ((1, 2, 20, 8), (1, 2, 20, 8), {"attn_mask": torch.eye(20)}, "reference"),
        ((1, 2, 20, 8), (1, 2, 20, 8), {"dropout_p": 0.5}, "not routed"),
        ((3, 2, 20, 8), (1, 2, 20, 8), {}, "not routed"),
        ((2, 20, 8), (2, 20, 8), {}, "not routed"),
    ],
)
def test_torchs_own_conventions_are_kept(query, key, options, route):
    tensors = torch.randn(query), torch.randn(key), torch.randn(key)
    fast, outputs = optimize(BareAttention()), []
    for module in (fast, BareAttention()):
        torch.manual_seed(0)
        outputs.append(module(*tensors, **options))
    assert error(*outputs) < 1e-5
    assert calls_besides_linear(fast) == {route: 1}
