"""Graph capture, on a stand-in that records torch's operations. It is not a device's graph."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import peft
import pytest
import torch

from omni_core import explain, optimize
from omni_core.api import Captured, InputError, Platform, compiled
from omni_core.integrations.explain import kernel_calls
from support import error, models, token_models
from support.planted import PlantedPlatform, planted


def rope(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def test_q_survives_the_call_for_k_and_later_replays():
    captured, (cos, sin) = Captured(rope, PlantedPlatform()), torch.randn(2, 5, 8)
    inputs = torch.randn(6, 5, 8)
    outputs = [captured(x, cos, sin=sin) for x in inputs]
    assert captured.replays == 4
    assert torch.equal(torch.stack(outputs), rope(inputs, cos, sin))


def test_eager_results_are_not_copied():
    made = []
    captured = Captured(lambda x: made.append(x + 1) or made[-1], PlantedPlatform())
    assert captured(torch.ones(2)) is made[0]
    assert captured(torch.ones(2)) is made[1]
    with torch.enable_grad():
        assert captured(torch.ones(2)) is made[-1]
    assert captured.replays == 0


def test_shapes_and_other_arguments_each_get_a_graph_up_to_a_limit():
    captured = Captured(lambda x, factor: {"y": x * factor}, PlantedPlatform())
    for _ in range(3):
        for size, factor in [(n, f) for n in range(1, 6) for f in (2, 3)]:
            x = torch.randn(size)
            assert torch.equal(captured(x, factor)["y"], x * factor)
    assert captured.replays == 4


def test_threads_share_a_graph_safely():
    captured = Captured(lambda x: (x @ x).sin(), PlantedPlatform())
    inputs = torch.randn(60, 64, 64)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(captured), inputs))
    assert captured.replays == 58
    assert error(torch.stack(outputs), (inputs @ inputs).sin()) < 1e-5


@pytest.mark.parametrize(
    ("function", "platform", "reason"),
    [
        (lambda x: x * x.sum().item(), PlantedPlatform(), "not permitted"),
        (lambda x: torch.from_numpy(x.numpy() * 2), PlantedPlatform(), "differed"),
        (lambda x: SimpleNamespace(y=x * 2), PlantedPlatform(), "returns a SimpleNamespace"),
        (torch.sin, type("Plain", (Platform,), {"device_type": "cpu"})(), "no graphs for cpu"),
    ],
)
def test_what_cannot_be_captured_stays_eager(function, platform, reason, caplog):
    captured = Captured(function, platform)
    inputs = torch.randn(4, 3)
    assert str([captured(x) for x in inputs]) == str([function(x) for x in inputs])
    assert reason in captured.failure
    assert reason in caplog.text


def test_a_compiler_that_reuses_its_buffers_is_copied_from():
    buffer = torch.empty(5, 8)

    def reusing(graph, example_inputs):
        return lambda *inputs: (buffer.copy_(graph(*inputs)[0]),)

    q, k, cos, sin = torch.randn(4, 5, 8)
    bare, wrapped = torch.compile(rope, backend=reusing), compiled(rope, backend=reusing)
    for function, survives in ((bare, False), (wrapped, True)):
        first = function(q, cos, sin)
        function(k, cos, sin)
        assert torch.equal(first, rope(q, cos, sin)) == survives


@pytest.fixture
def unets():
    stock = models.unet()
    with planted(graph_capture=True):
        fast = optimize(copy.deepcopy(stock), platform="planted")
        check(stock, fast)
        assert kernel_calls(fast)["replayed"] == 2
        yield stock, fast


def check(stock, fast):
    inputs = [(torch.randn(1, 3, 8, 8), torch.tensor(step)) for step in (900, 600, 300, 0)]
    for output, arguments in zip([fast(*arguments) for arguments in inputs], inputs, strict=True):
        assert error(output.sample, stock(*arguments).sample) < 1e-5


def add_lora(unet):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, unet).eval()


@pytest.mark.parametrize(
    ("change", "replays"),
    [
        (lambda unet: unet.conv_in.weight.data.mul_(2), 6),
        (lambda unet: setattr(unet.conv_in.weight, "data", unet.conv_in.weight * 2), 4),
        (lambda unet: setattr(unet.conv_norm_out, "eps", 1.0), 4),
        (lambda unet: setattr(unet, "conv_act", torch.nn.GELU().eval()), 4),
        (lambda unet: unet.conv_in.register_forward_hook(lambda *call: call[2] * 2), 2),
        (lambda unet: unet.register_to_config(center_input_sample=True), 4),
        (add_lora, 2),
    ],
)
def test_a_replayed_model_follows_its_changes(unets, change, replays):
    for unet in unets:
        change(unet)
    check(*unets)
    assert kernel_calls(unets[1])["replayed"] == replays
    assert ("not routed" in explain(unets[1]).partition("graph")[2]) == (replays == 2)


def test_a_replayed_model_copies_and_pickles(unets):
    stock, fast = unets
    check(stock, pickle.loads(pickle.dumps(copy.deepcopy(fast))))


def test_graphs_are_freed_when_the_weights_move(unets):
    fast = unets[1]
    graphs = weakref.ref(fast._omni_patch._capture.graphs)
    fast.double()
    gc.collect()
    assert graphs() is None


@pytest.mark.parametrize("ours", [True, False])
def test_a_graph_follows_weights_that_were_cast_once(ours):
    stock, latents = token_models.h3_vae()[0].decoder, torch.randn(1, 24, 2, 2, 3)
    with planted(graph_capture=ours) as selector:
        fast = optimize(copy.deepcopy(stock), platform="planted")
        run = fast if ours else Captured(fast, selector.platform)
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                assert all(torch.equal(run(latents), stock(latents)) for _ in range(3))
            for model in (stock, fast):
                model.proj_out.weight.data.mul_(2)
        assert (kernel_calls(fast)["replayed"] if ours else run.replays) >= 2
        assert kernel_calls(fast)["cast once"]


@pytest.mark.parametrize(("default", "variable"), [(True, "0"), (False, "1"), (False, "")])
def test_the_environment_overrides_the_platform(default, variable, monkeypatch):
    monkeypatch.setenv("OMNI_GRAPH_CAPTURE", variable)
    stock = models.unet()
    with planted(graph_capture=default):
        fast = optimize(copy.deepcopy(stock), platform="planted")
        check(stock, fast)
        assert kernel_calls(fast)["replayed"] == (2 if variable == "1" else 0)


def test_a_bad_switch_is_refused(monkeypatch):
    monkeypatch.setenv("OMNI_GRAPH_CAPTURE", "maybe")
    with pytest.raises(InputError, match=r"OMNI_GRAPH_CAPTURE .* 0 or 1"):
        optimize(torch.nn.Identity())
