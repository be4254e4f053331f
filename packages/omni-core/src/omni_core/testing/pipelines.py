"""Checks that tiny stock models, optimized on the device, agree with themselves in float32."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from omni_core.integrations.explain import routes
from omni_core.integrations.optimize import optimize
from omni_core.kernels.tolerances import tolerance
from omni_core.plugin.families import family_table
from omni_core.testing.models import ConformanceModel, ConformanceVae, Place
from omni_core.testing.subject import Subject, expect


def tiny_models() -> dict[str, Callable[[], ConformanceModel]]:
    """Returns the builders of the generic models and of the installed families', by name."""
    builders = {"ddim": _ddim, "llama": _llama}
    for name, entry in family_table("conformance_models").items():
        if not isinstance(entry, ConformanceVae):
            builders[name] = entry
    return dict(sorted(builders.items()))


_OPERATORS_IN_PRODUCTS = {"rms_norm": "rms_norm", "swiglu": "swiglu", "gate": "scaled_residual"}
"""By a linear kernel's feature, the operator whose work it takes over."""


def check(build: Callable[[], ConformanceModel], subject: Subject) -> str:
    """Checks one model, and returns the names of the kernels that it ran on."""
    torch.default_generator.manual_seed(0)
    tiny = build()
    device, dtype = subject.device, subject.dtype
    autocast = tiny.autocast and dtype != torch.float32
    weight_dtype = torch.float32 if autocast else dtype
    exact = tiny.run(tiny.model.eval(), lambda x: x).double()

    def place(x: Tensor) -> Tensor:
        return x.to(device, weight_dtype if x.is_floating_point() else x.dtype)

    def relative_error(model: Any) -> float:
        with torch.autocast(device.type, dtype, enabled=autocast):
            output = tiny.run(model, place)
        return float((output.cpu().double() - exact).norm() / exact.norm())

    stock = torch.nn.Module.to(tiny.model, device, weight_dtype)
    optimized = optimize(copy.deepcopy(stock), platform=subject.record.name)
    error, stock_error = relative_error(optimized), relative_error(stock)
    # A narrow dtype costs the stock model accuracy too, so the bar moves with it.
    limit = 2 * stock_error + tolerance(dtype) / 4
    expect(error <= limit, f"its relative error is {error:.1e}, and stock's is {stock_error:.1e}")

    routes_taken = routes(optimized)
    for route in routes_taken:
        expect(route.kernel, f"{route.operator} was not routed: {route.refusals}")
    offered = {route.operator for route in routes_taken}
    implemented = {kernel.operator for kernel in subject.platform.kernels()}
    kernels_run = sorted({route.kernel for route in routes_taken if route.kernel})
    for kernel in subject.platform.kernels():
        if kernel.operator == "linear" and kernel.name in kernels_run:
            features = _OPERATORS_IN_PRODUCTS.keys() & kernel.limits.features
            offered.update(_OPERATORS_IN_PRODUCTS[feature] for feature in features)
    for operator in implemented.intersection(tiny.operators):
        expect(operator in offered, f"no {operator} was offered")
    subject.require_exercised(kernels_run)
    return ", ".join(kernels_run)


def tiny_unet() -> Any:
    """Returns a UNet for 8 by 8 pictures, with both convolutions and attention."""
    from diffusers import UNet2DModel

    return UNet2DModel(
        sample_size=8,
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
        block_out_channels=[16, 64],
        attention_head_dim=64,
        norm_num_groups=2,
        layers_per_block=1,
    )


def tiny_llama(vocab_size: int) -> Any:
    """Returns a one-layer language model whose two query heads share a key head."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=1,
        hidden_size=128,
        intermediate_size=32,
        vocab_size=vocab_size,
        initializer_range=0.1,
    )
    return LlamaForCausalLM(config)


def _ddim() -> ConformanceModel:
    from diffusers import DDIMScheduler

    model = tiny_unet()
    noise = torch.randn(1, 3, 8, 8)

    def denoise(unet: Any, place: Place) -> Tensor:
        scheduler = DDIMScheduler(clip_sample=False)
        scheduler.set_timesteps(3)
        x = noise
        for timestep in scheduler.timesteps:
            prediction = unet(place(x), timestep).sample.float().cpu()
            x = scheduler.step(prediction, timestep, x).prev_sample
        return x - noise

    operators = {"attention", "convolution", "group_norm_silu"}
    return ConformanceModel(model=model, run=denoise, operators=operators)


def _llama() -> ConformanceModel:
    vocab_size, length, padding = 50, 23, 6
    tokens = torch.randint(vocab_size, (2, length))

    def continue_text(model: Any, place: Place) -> Tensor:
        cache, logits = None, []
        for new_tokens in tokens.split([19, 3, 1], dim=1):  # A prefill, a chunk and a decode.
            output = model(place(new_tokens), past_key_values=cache)
            cache = output.past_key_values
            logits.append(output.logits)
        second_is_padded = place(torch.arange(length) >= torch.tensor([[0], [padding]]))
        logits.append(model(place(tokens), attention_mask=second_is_padded).logits[:, padding:])
        return torch.cat(logits, dim=1)

    model = tiny_llama(vocab_size)
    return ConformanceModel(model=model, run=continue_text, operators={"attention"})
