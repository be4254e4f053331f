"""Tiny stock models with seeded weights, optimized on the device, against themselves in float32."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omni_core.config.settings import resolve
from omni_core.integrations.explain import routes
from omni_core.integrations.optimize import optimize
from omni_core.kernels.selection import tolerance
from omni_core.testing.subject import Subject, expect

_MIXED_BLOCKS = {
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
}


@dataclass(frozen=True)
class Pipeline:
    model: Any
    call: Callable[[Any, Callable[[Tensor], Tensor]], Tensor]
    """Takes the model, and what moves a tensor to its device and dtype."""
    operators: set[str]
    """Each must be offered to the platform's kernels for it."""
    autocast: bool = False


def _ddim() -> Pipeline:
    from diffusers import DDIMScheduler, UNet2DModel

    def sample(unet: Any, place: Callable[[Tensor], Tensor]) -> Tensor:
        scheduler, x = DDIMScheduler(clip_sample=False), noise
        scheduler.set_timesteps(3)
        for step in scheduler.timesteps:
            x = scheduler.step(unet(place(x), step).sample.float().cpu(), step, x).prev_sample
        return x - noise

    sizes = {"block_out_channels": [16, 64], "attention_head_dim": 64, "norm_num_groups": 2}
    unet = UNet2DModel(**_MIXED_BLOCKS, **sizes, layers_per_block=1)
    noise = torch.randn(1, 3, 8, 8)
    return Pipeline(unet, sample, {"attention", "convolution", "group_norm_silu"})


def _flux() -> Pipeline:
    from diffusers import FluxTransformer2DModel

    def step(model: Any, place: Callable[[Tensor], Tensor]) -> Any:
        image, text, pooled, time = map(place, inputs)
        ids = place(positions)
        return model(image, text, pooled, time, img_ids=ids[5:], txt_ids=ids[:5]).sample

    model = FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    )
    inputs = torch.randn(1, 16, 8), torch.randn(1, 5, 16), torch.randn(1, 16), torch.tensor([0.5])
    positions = torch.randint(8, (21, 3)).float()
    return Pipeline(model, step, {"attention", "rope"})


def _h3_vae() -> Pipeline:
    from diffusers import AutoencoderKLMiniMaxH3

    def decode(vae: Any, place: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([vae.decode(place(clip)).sample for clip in clips])

    vae = AutoencoderKLMiniMaxH3(
        block_out_channels=(4,) * 6,
        layers_per_block=1,
        norm_num_groups=2,
        decoder_num_layers=1,
        decoder_num_attention_heads=2,
    )
    for name, weight in vae.named_parameters():
        if name.endswith(("scale1", "scale2")):  # They start at zero, which would hide the block.
            weight.normal_(std=2.0)
    clips = torch.randn(3, 1, 24, 7, 1, 2)
    operators = {"attention", "rms_norm", "rope", "swiglu", "scaled_residual"}
    return Pipeline(vae, decode, operators, autocast=True)


def _llama() -> Pipeline:
    from transformers import LlamaConfig, LlamaForCausalLM

    def continue_text(model: Any, place: Callable[[Tensor], Tensor]) -> Tensor:
        cache, logits = None, []
        for first, last in ((0, 19), (19, 22), (22, 23)):
            output = model(place(tokens[:, first:last]), past_key_values=cache)
            cache = output.past_key_values
            logits.append(output.logits)
        keep = place(torch.arange(23) >= torch.tensor([[0], [6]]))
        logits.append(model(place(tokens), attention_mask=keep).logits[:, 6:])
        return torch.cat(logits, dim=1)

    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    sizes = {"hidden_size": 128, "intermediate_size": 32, "vocab_size": 50}
    tokens = torch.randint(50, (2, 23))
    model = LlamaForCausalLM(LlamaConfig(**heads, **sizes, initializer_range=0.1))
    return Pipeline(model, continue_text, {"attention"})


PIPELINES = {"ddim": _ddim, "flux": _flux, "h3-vae": _h3_vae, "llama": _llama}


def check(build: Callable[[], Pipeline], subject: Subject) -> str:
    torch.default_generator.manual_seed(0)
    pipeline = build()
    device, dtype = subject.device, getattr(torch, resolve({}, subject.record.defaults).dtype)
    autocast = pipeline.autocast and dtype != torch.float32
    stored = torch.float32 if autocast else dtype
    exact = pipeline.call(pipeline.model.eval(), lambda x: x).double()

    def place(x: Tensor) -> Tensor:
        return x.to(device, stored if x.is_floating_point() else x.dtype)

    def error(model: Any) -> float:
        with torch.autocast(device.type, dtype, enabled=autocast):
            output = pipeline.call(model, place)
        return float((output.cpu().double() - exact).norm() / exact.norm())

    stock = torch.nn.Module.to(pipeline.model, device, stored)
    optimized = optimize(copy.deepcopy(stock), platform=subject.record.name)
    ours, theirs = error(optimized), error(stock)
    limit = 2 * theirs + tolerance(dtype) / 4
    expect(ours <= limit, f"its relative error is {ours:.1e}, and stock's is {theirs:.1e}")

    taken = routes(optimized)
    for route in taken:
        expect(route.kernel, f"{route.operator} was not routed: {route.refusals}")
    for operator in pipeline.operators:
        offered = any(route.operator == operator for route in taken)
        expect(
            offered or len(subject.selector.ranking(operator)) == 1, f"no {operator} was offered"
        )
    return ", ".join(sorted({route.kernel or "" for route in taken}))
