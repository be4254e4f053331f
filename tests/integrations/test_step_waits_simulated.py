"""How often an optimized denoiser's step waits for the simulated device, beside a stock one's."""

import copy
from dataclasses import replace
from functools import partial

import diffusers
import pytest
import torch
from torch import nn
from torch.nn import functional

from omni_core import Omni, optimize
from omni_core.api import Kernel, Limits
from omni_core.families.flux import seeded as seeded_flux
from omni_core.integrations.explain import kernel_calls
from omni_core.kernels.platforms import substitute
from omni_core.kernels.selection import Selector
from omni_core.testing.seeded import save_pipeline
from omni_core.testing.simulated import BACKEND, SimulatedPlatform, as_kernel
from omni_core.testing.simulated.kernels import simulated_kernels
from support import error, models, stand_ins, token_models

pytestmark = pytest.mark.simulated


def attend_in_segments(call):
    def one(*tensors):
        return stand_ins.attention(*tensors, call.scale, call.causal)

    if call.packing is None:
        return one(call.query, call.key, call.value)
    offsets = call.packing.query_offsets.tolist(), call.packing.key_offsets.tolist()
    return stand_ins.by_sequence(one, call.query[0], call.key[0], call.value[0], *offsets)[None]


@pytest.fixture
def segments(simulated):
    """A platform whose attention is cut into segments and packed, as FlashAttention-3's is."""
    limits = Limits(
        dtypes={torch.float32}, features={"intervals"}, max_head_dim=64, segments=True, packed=True
    )
    launch = as_kernel(attend_in_segments)
    kernel = Kernel(name="segments", operator="attention", load=lambda: launch, limits=limits)
    platform = SimulatedPlatform([kernel, *simulated_kernels()])
    with substitute(Selector(replace(BACKEND, name="segments"), platform)):
        yield "segments"


def randn(*shape):
    return torch.randn(shape).to("sim")


def padding(*lengths):
    return (torch.arange(5) < torch.tensor(lengths)[:, None]).to("sim")


def flux():
    inputs = randn(2, 9, 8), randn(2, 5, 12), randn(2, 4), randn(2), randn(9, 3), randn(5, 3)
    return token_models.flux()[0], inputs


def unet():
    return models.conditional_unet(), (randn(2, 4, 8, 8), randn(), randn(2, 5, 32))


def wan():
    return models.wan_transformer(), (randn(2, 16, 2, 4, 6), randn(2), randn(2, 7, 32))


def qwen_image():
    sizes = {"in_channels": 8, "joint_attention_dim": 12, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.QwenImageTransformer2DModel(**token_models.HEADS, **sizes, num_layers=3)
    inputs = randn(2, 6, 8), randn(2, 5, 12), padding(5, 2), randn(2), [[(1, 2, 3)]] * 2
    return models.shaken(model), inputs


def waits_added(simulated, stock, fast, inputs):
    """Returns how many more waits the optimized model's second step has than the stock one's."""
    outputs, waits = [], []
    for model in (stock, fast):
        model(*inputs)
        with simulated.counting() as counts:
            outputs.append(model(*inputs)[0])
        waits.append(counts.waits.total())
    assert error(outputs[1].cpu(), outputs[0].cpu()) < 1e-4
    return waits[1] - waits[0]


def pair(model, **options):
    return model.to("sim"), optimize(copy.deepcopy(model), **options)


@pytest.mark.parametrize("build", [flux, unet, wan, qwen_image])
def test_a_step_waits_no_more_than_stock(simulated, build):
    model, inputs = build()
    stock, fast = pair(model)
    assert waits_added(simulated, stock, fast, inputs) <= 0
    assert kernel_calls(fast)["simulated.attention"]


def test_a_step_of_omni_waits_no_more_than_a_pipelines(simulated, tmp_path):
    def waits_of_one_step(generate):
        waits = []
        for steps in (2, 2, 3):  # The first call checks the kernels.
            with simulated.counting() as counts:
                generate(f"a cat {len(waits)}", width=32, height=32, num_inference_steps=steps)
            waits.append(counts.waits.total())
        return waits[2] - waits[1]

    folder = save_pipeline(seeded_flux.flux, tmp_path)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder).to("sim")
    with simulated.hollow(), Omni(folder, dtype="float32") as omni:
        ours = waits_of_one_step(partial(omni.generate, seed=0, max_sequence_length=16))
        stock = waits_of_one_step(partial(pipeline, max_sequence_length=16))
    assert ours <= stock


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_key_padding_on_a_segment_kernel_waits_once_a_step(simulated, segments, mode):
    with mode():
        model, inputs = qwen_image()
        stock, fast = pair(model, platform=segments)
        assert waits_added(simulated, stock, fast, inputs) == 1
        assert kernel_calls(fast)["segments"] == 6
        inputs[2].data.copy_(padding(1, 4))  # No count of writes shows this.
        assert error(fast(*inputs)[0].cpu(), stock(*inputs)[0].cpu()) < 1e-4


class PaddedAttention(nn.Module):
    def forward(self, x, keep):
        return functional.scaled_dot_product_attention(x, x, x, keep[:, None, None])


class Layers(nn.ModuleList):
    narrows_padding = False

    def forward(self, x, keep):
        keep = keep.clone()
        for index, layer in enumerate(self):
            x = layer(x, keep)
            if self.narrows_padding:
                keep[:, -1 - index].fill_(False)
        return (x,)


def test_any_models_layers_share_one_reading_until_the_padding_is_written(simulated, segments):
    stock, fast = pair(Layers(PaddedAttention() for _ in range(3)), platform=segments)
    inputs = randn(2, 2, 5, 8), padding(5, 4)
    assert waits_added(simulated, stock, fast, inputs) == 1
    stock.narrows_padding = fast.narrows_padding = True
    assert waits_added(simulated, stock, fast, inputs) == 3
    with torch.inference_mode():
        assert waits_added(simulated, stock, fast, inputs) == 3
