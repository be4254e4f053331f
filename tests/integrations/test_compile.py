"""`optimize` and `attend` under torch.compile, with no graph break."""

import copy
from collections import Counter

import pytest
import torch
import transformers

from omni_core import attend, explain, optimize
from omni_core.api import InputError
from omni_core.kernels.platforms import open_platform
from support import error, models, oracle, token_models

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    open_platform("cpu").compiled_routes.clear()


def compiled_calls():
    calls = Counter()
    for route, count in open_platform("cpu").compiled_routes.items():
        calls[route.kernel] += count
    return calls


def test_a_unet_keeps_its_kernels_under_inductor():
    stock = models.unet()
    fast = optimize(copy.deepcopy(stock))
    compiled = torch.compile(fast, fullgraph=True)
    inputs = [(torch.randn(2, 3, 16, 16), torch.tensor(step)) for step in (10, 500)]
    for output, arguments in zip(
        [compiled(*arguments) for arguments in inputs], inputs, strict=True
    ):
        assert error(output.sample, stock(*arguments).sample) < 1e-5
    assert compiled_calls()["cpu.attention"] == 8
    assert compiled_calls()["cpu.convolution"] > 60
    assert "Under torch.compile" in explain(fast)


def test_a_video_vae_keeps_its_kernels_across_frames():
    stock = models.video_vae(dim_mult=[1, 1], temperal_downsample=[True])
    fast, latents = optimize(copy.deepcopy(stock)), torch.randn(1, 16, 2, 4, 4)
    fast.decoder.compile(backend="aot_eager", fullgraph=True)
    assert error(fast.decode(latents).sample, stock.decode(latents).sample) < 1e-4
    assert compiled_calls()["cpu.convolution"] > 20


@pytest.mark.parametrize(("build", "calls"), [(token_models.h3, 3), (token_models.h3_vae, 2)])
def test_a_named_kernel_runs_in_a_compiled_transformer(build, calls):
    stock, run = build()
    fast = optimize(copy.deepcopy(stock), attention="cpu.attention")
    getattr(fast, "decoder", fast).compile(backend="aot_eager", fullgraph=True)
    assert error(run(fast), run(stock)) < 1e-5
    assert compiled_calls() == {"cpu.attention": calls}


def test_repeated_blocks_need_no_more_graphs_than_stock():
    stock, run = token_models.wan()
    stock.blocks.extend(copy.deepcopy(stock.blocks))
    fast, graphs = optimize(copy.deepcopy(stock), attention="cpu.attention"), []
    for model in (stock, fast):
        model.compile_repeated_blocks(backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    expected, for_stock = run(stock), len(graphs)
    assert error(run(fast), expected) < 1e-5
    assert (len(graphs), compiled_calls()) == (2 * for_stock, {"cpu.attention": 8})


def test_optimize_may_follow_compile():
    stock, run = token_models.flux()
    fast = torch.compile(copy.deepcopy(stock), backend="aot_eager", fullgraph=True)
    assert error(run(optimize(fast, attention="cpu.attention")), run(stock)) < 1e-5
    assert compiled_calls() == {"cpu.attention": 2}


def test_a_language_model_keeps_its_padding():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
    stock = transformers.LlamaModel(config).eval()
    fast = torch.compile(optimize(copy.deepcopy(stock)), backend="aot_eager", fullgraph=True)
    tokens, keep = torch.randint(50, (2, 20)), torch.arange(20) >= torch.tensor([[0], [6]])
    output, expected = (model(tokens, keep, use_cache=False)[0][keep] for model in (fast, stock))
    assert error(output, expected) < 1e-5
    assert compiled_calls().total() == 1


def test_attend_takes_new_lengths_and_reports_a_refusal():
    def spans(q, kernel, mask=None):
        options = {"mask": mask} if mask is not None else {"full_attn_spans": [[(3, 9)], []]}
        return attend(q, q, q, **options, kernel=kernel)

    compiled = torch.compile(spans, backend="aot_eager", fullgraph=True)
    for length in (20, 31, 47):
        q = torch.randn(2, length, 2, 8)
        expected = oracle.attention(q, q, q, full_attn_spans=[[(3, 9)], []])
        assert error(compiled(q, "cpu.attention"), expected) < 1e-5
    assert compiled_calls() == {"cpu.attention": 3}
    with pytest.raises(InputError, match="additive_mask"):
        compiled(q, "cpu.attention", torch.randn(1, 1, 47, 47))


def test_training_and_export_use_torchs_operators():
    stock, x = models.image_vae().decoder, torch.randn(1, 4, 8, 8)
    fast = optimize(copy.deepcopy(stock))
    assert "omni." not in torch.export.export(fast, (x,)).graph_module.code
    with torch.enable_grad():
        torch.compile(fast, backend="eager", fullgraph=True)(x).sum().backward()
        stock(x).sum().backward()
    assert error(fast.conv_in.weight.grad, stock.conv_in.weight.grad) < 1e-4
    assert not compiled_calls()
