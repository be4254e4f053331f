"""Optimized diffusers models against their stock selves."""

import copy
import inspect
import pickle

import diffusers
import peft
import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from torch.nn import functional

from omni_core import explain, optimize
from omni_core.api import InputError
from omni_core.integrations.fusions import base as fusion
from support import error, models
from support.routes import calls_besides_linear

NOISE = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def step(unet):
    return unet(NOISE.to(unet.dtype), 10).sample


def pair(model, **options):
    return model, optimize(copy.deepcopy(model), **options)


def round_trip(shape):
    def run(vae):
        latents = vae.encode(torch.randn(shape)).latent_dist.mode()
        return vae.decode(latents).sample

    return run


def conditioned(unet):
    keep = torch.arange(20) < torch.tensor([[20], [7]])
    text = torch.randn(2, 20, 32)
    return unet(torch.randn(2, 4, 10, 9), 10, text, encoder_attention_mask=keep).sample


def wan_2_2():
    sizes = {"in_channels": 12, "out_channels": 12, "decoder_base_dim": 16}
    return models.video_vae(is_residual=True, patch_size=2, **sizes)


ARCHITECTURES = {
    "unet": (models.unet, step),
    "unet scale-shift": (lambda: models.unet(resnet_time_scale_shift="scale_shift"), step),
    "unet rescaled": (lambda: models.unet(mid_block_scale_factor=2, downsample_padding=0), step),
    "conditional unet": (models.conditional_unet, conditioned),
    "image vae": (models.image_vae, round_trip((2, 3, 44, 28))),
    "wan vae": (models.video_vae, round_trip((2, 3, 13, 32, 40))),
    "wan vae, one frame": (models.video_vae, round_trip((1, 3, 1, 32, 32))),
    "wan 2.2 vae": (wan_2_2, round_trip((1, 3, 9, 64, 64))),
    "qwen-image vae": (
        lambda: models.video_vae("AutoencoderKLQwenImage"),
        round_trip((1, 3, 5, 32, 32)),
    ),
}


def same_inputs(run, *both):
    for model in both:
        torch.manual_seed(1)
        yield run(model)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_matches_stock_on_our_kernels(name):
    make, run = ARCHITECTURES[name]
    stock, fast = pair(make())
    expected, output = same_inputs(run, stock, fast)
    assert error(output, expected) < 1e-4
    assert output.is_contiguous() or not expected.is_contiguous()
    calls = calls_besides_linear(fast)
    assert calls["cpu.convolution"] > 20
    assert calls["cpu.attention"] > 0
    # An odd-sized upsampling, and the encoders' convolutions that drop frames, stay on torch.
    assert calls["not routed"] <= (6 if "vae" in name else name == "conditional unet"), explain(
        fast
    )


@pytest.mark.parametrize("name", ["unet", "image vae", "wan vae"])
def test_the_reference_platform_changes_no_bit(name):
    make, run = ARCHITECTURES[name]
    stock, fast = pair(make(), platform="reference")
    assert torch.equal(*same_inputs(run, stock, fast))
    assert set(calls_besides_linear(fast)) == {"reference"}


def test_a_transformer_behind_the_private_dispatcher_is_routed():
    stock, fast = pair(models.wan_transformer())
    inputs = torch.randn(1, 16, 2, 8, 8), torch.tensor([5]), torch.randn(1, 7, 32)
    assert error(fast(*inputs).sample, stock(*inputs).sample) < 1e-5
    assert calls_besides_linear(fast) == {"cpu.attention": 4, "cpu.rms_norm": 8, "cpu.rope": 4}


def test_a_one_pixel_latent():
    stock, fast = pair(models.video_vae(), attention="cpu.attention")
    latents = torch.randn(1, 16, 2, 1, 1)
    assert error(fast.decode(latents).sample, stock.decode(latents).sample) < 1e-4
    assert calls_besides_linear(fast)["cpu.attention"] == 2


def test_real_stable_diffusion_vae_weights():
    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse", use_safetensors=True)
    picture = functional.interpolate(torch.rand(1, 3, 6, 6) * 2 - 1, size=96, mode="bilinear")
    latents = vae.encode(picture).latent_dist.mode()
    expected = vae.decode(latents).sample
    optimize(vae)
    assert error(vae.encode(picture).latent_dist.mode(), latents) < 1e-4
    assert error(vae.decode(latents).sample, expected) < 1e-4
    assert calls_besides_linear(vae)["cpu.convolution"] > 60


@pytest.mark.parametrize(
    "changes",
    [{"act_fn": "mish"}, {"downsample_type": "resnet", "upsample_type": "resnet"}],
    ids=str,
)
def test_blocks_that_cannot_be_fused_still_match(changes):
    stock, fast = pair(models.unet(**changes))
    assert error(step(fast), step(stock)) < 1e-4
    assert calls_besides_linear(fast)["not routed"] > 0


def test_a_model_with_nothing_to_speed_up():
    stock, fast = pair(torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.ReLU()))
    assert torch.equal(fast(NOISE), stock(NOISE))
    assert "runs unchanged" in explain(fast)
    assert "not optimized" in explain(stock)


def test_callers_get_the_stock_layout():
    controlnet = optimize(diffusers.ControlNetModel.from_unet(models.conditional_unet()))
    output = controlnet(
        torch.randn(1, 4, 8, 8), 1, torch.randn(1, 4, 32), torch.randn(1, 3, 64, 64)
    )
    assert all(x.is_contiguous() for x in (*output.down_block_res_samples, output[1]))

    custom = optimize(torch.nn.ModuleDict({"conv_in": torch.nn.Conv2d(64, 8, 3)}))
    assert custom.conv_in(torch.randn(1, 64, 8, 8)).is_contiguous()
    assert calls_besides_linear(custom) == {"cpu.convolution": 1}


def test_twice_is_once():
    _, once = pair(models.unet(), attention="reference")
    twice = copy.deepcopy(once)
    assert optimize(twice) is twice
    assert torch.equal(step(twice), step(once))
    assert calls_besides_linear(twice) == calls_besides_linear(once)


def test_only_the_instance_changes():
    forward, sdpa = ResnetBlock2D.forward, functional.scaled_dot_product_attention
    stock, fast = pair(models.unet())
    step(fast)
    assert (ResnetBlock2D.forward, functional.scaled_dot_product_attention) == (forward, sdpa)
    assert list(fast.state_dict()) == list(stock.state_dict())
    assert [type(m) for m in fast.modules()] == [type(m) for m in stock.modules()]
    assert inspect.signature(fast.conv_in.forward) == inspect.signature(stock.conv_in.forward)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(clone):
    stock, fast = pair(models.unet())
    twin = clone(fast)
    for parameter in fast.parameters():
        parameter.zero_()
    assert error(step(twin), step(stock)) < 1e-4
    assert calls_besides_linear(twin)["cpu.convolution"]


def add_lora(unet):
    targets = ["conv1", "to_q", "time_emb_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(unet, config)


def wrap_around(x, weight, bias):
    return functional.conv2d(functional.pad(x, (1, 1, 1, 1), mode="circular"), weight, bias)


def block(unet):
    return unet.mid_block.resnets[0]


CHANGES = {
    "one weight through .data": lambda m: block(m).conv1.weight.data[3, 5, 1].add_(9),
    "load_state_dict": lambda m: m.load_state_dict(models.unet().state_dict()),
    "a new layer": lambda m: setattr(block(m), "conv2", torch.nn.Conv2d(64, 64, 5, padding=2)),
    "channels last": lambda m: (m.to(memory_format=torch.channels_last), m.conv_out.bias.add_(1)),
    "a hook": lambda m: block(m).norm2.register_forward_hook(lambda _, inputs, out: out * 3),
    "a replaced forward": lambda m: setattr(block(m).conv1, "forward", torch.tanh),
    "seamless padding": lambda m: setattr(block(m).conv1, "_conv_forward", wrap_around),
    "circular padding": lambda m: setattr(block(m).conv1, "padding_mode", "circular"),
    "lora": add_lora,
    "fused lora": lambda m: add_lora(m).merge_and_unload(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_later_changes(change):
    stock, fast = pair(models.unet())
    before = step(fast)
    list(same_inputs(CHANGES[change], stock, fast))
    assert error(step(stock), before) > 1e-3
    assert error(step(fast), step(stock)) < 1e-4


@pytest.mark.parametrize("offload_first", [False, True])
def test_it_works_beside_offload_hooks(offload_first):
    def offload(model):
        cpu = torch.device("cpu")
        model.enable_group_offload(cpu, cpu, offload_type="leaf_level")

    stock = models.unet()
    fast = copy.deepcopy(stock)
    for apply in (offload, optimize) if offload_first else (optimize, offload):
        apply(fast)
    assert error(step(fast), step(stock)) < 1e-4


def test_another_dtype_runs_stock_and_says_why():
    stock, fast = (model.to(torch.float16) for model in pair(models.unet()))
    assert torch.equal(step(fast), step(stock))
    assert "cpu.convolution refused: the dtype is float16; it supports float32" in explain(fast)


@pytest.mark.parametrize(
    ("weights", "inputs"), [(torch.float32,) * 2, (torch.bfloat16, torch.float16)]
)
def test_autocast_gives_torchs_accuracy_and_dtype(weights, inputs):
    stock, fast = (model.to(weights) for model in pair(models.unet()))
    exact = step(copy.deepcopy(stock).float())
    with torch.autocast("cpu", torch.bfloat16):
        expected, output = (model(NOISE.to(inputs), 10).sample for model in (stock, fast))
    assert output.dtype == expected.dtype
    assert error(output, exact) < 1.25 * error(expected, exact)


@pytest.mark.parametrize("trained", ["", "conv2.bias"])
def test_training_gets_its_gradients(trained):
    both = pair(models.unet())
    for model in both:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.endswith(trained))
        with torch.enable_grad():
            step(model).square().sum().backward()
    expected, gradient = (model.down_blocks[0].resnets[0].conv2.bias.grad for model in both)
    assert error(gradient, expected) < 1e-4
    assert "torch.no_grad()" in explain(both[1])


def test_active_dropout_is_kept():
    fast = optimize(models.unet(dropout=0.5)).train()
    assert not torch.allclose(step(fast), step(fast), atol=1e-3)
    assert "dropout is active" in explain(fast)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["compile", "export", "jit"])
def test_a_tracer_records_the_computation(tracer):
    stock, fast = pair(models.image_vae().decoder)
    first, second = torch.randn(2, 1, 4, 8, 8)
    traced = {
        "compile": lambda: torch.compile(fast, backend="eager", fullgraph=True),
        "export": lambda: torch.export.export(fast, (first,)).module(),
        "jit": lambda: torch.jit.trace(fast, first, check_trace=False),
    }[tracer]()
    assert error(traced(second), stock(second)) < 1e-4


def test_a_video_block_may_stop_fusing_between_frames():
    stock, fast = pair(models.video_vae().decoder.mid_block.resnets[0])
    frames, caches = torch.randn(3, 1, 48, 1, 6, 6), ([None, None], [None, None])
    for index, frame in enumerate(frames):
        if index == 2:
            fast.norm1.register_forward_hook(lambda *_: None)
        assert error(fast(frame, caches[0], [0]), stock(frame, caches[1], [0])) < 1e-4
    assert calls_besides_linear(fast)["not routed"] == 1


def test_an_untested_diffusers_is_checked_block_by_block(monkeypatch):
    monkeypatch.setattr(fusion, "DIFFUSERS_IS_TESTED", False)
    stock, fast = pair(models.video_vae())
    assert error(*same_inputs(round_trip((1, 3, 5, 16, 16)), fast, stock)) < 1e-4
    assert "differently" not in explain(fast)

    old = ResnetBlock2D.forward
    monkeypatch.setattr(ResnetBlock2D, "forward", lambda *arguments: old(*arguments) * 0.5)
    stock, fast = pair(models.unet())
    assert error(step(fast), step(stock)) < 1e-4
    assert "computes the block differently" in explain(fast)


def test_explain_before_and_after_a_call():
    pipeline = optimize(models.ddpm_pipeline())
    assert "no calls yet; it will try cpu.convolution, reference" in explain(pipeline)
    pipeline(num_inference_steps=2)
    report = explain(pipeline)
    assert "unet: platform cpu" in report
    assert "cpu.attention: 8 calls" in report
    assert "cpu.convolution refused: torch is faster" in report
    assert "Packed weights and scratch" in report


@pytest.mark.parametrize(
    "option", ["offload", "vae_tiling", "lora", "cache", "platform", "attention"]
)
def test_what_cannot_be_honoured_is_refused_before_any_change(option):
    unet = models.unet()
    with pytest.raises(InputError, match=f"(?i){option}"):
        optimize(unet, **{option: "nonsense"})
    assert "not optimized" in explain(unet)


def test_other_objects_are_refused():
    with pytest.raises(InputError, match="not a str"):
        optimize("google/ddpm-cifar10-32")


def test_a_named_kernel_that_refuses_is_an_error():
    with pytest.raises(InputError, match="refuses this call: the dtype is float64"):
        step(optimize(models.unet().double(), attention="cpu.attention"))
