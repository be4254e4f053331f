"""A family from another package lists its own classes, which are not diffusers', in its tables."""

import copy
import subprocess
import sys

import diffusers
import pytest
import torch
from torch import nn
from torch.nn import functional

from omni_core import explain, optimize
from omni_core.api import InputError, SwiGlu
from omni_core.config.cache import StepCache
from omni_core.integrations.fusions.base import bypass
from omni_core.integrations.fusions.layers import SwiGluFusion
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables
from omni_core.integrations.graph_replay import GraphReplay
from omni_core.integrations.step_cache import limits
from omni_core.integrations.step_cache.traits import SeaCacheSupport, StepCacheTraits
from omni_core.plugin.families import family_table
from support import error, models, pipelines
from support.planted import fused_kernels, planted
from support.routes import calls_besides_linear

X = torch.randn(2, 6, 16, generator=torch.Generator().manual_seed(0))


class Activation(nn.Module):
    def forward(self, x):
        return functional.silu(x)


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.activation = nn.Linear(16, 8), nn.Linear(16, 8), Activation()

    def forward(self, x):
        return self.activation(self.gate(x)) * self.up(x)


class GatedFusion(SwiGluFusion):
    def fused(self, ops, x):
        bypass(self.module.activation, f"{__name__}.Activation")
        return ops.apply(SwiGlu(gate=self.module.gate(x), input=self.module.up(x)))


class SwappedFusion(SwiGluFusion):
    def fused(self, ops, x):
        return ops.apply(SwiGlu(gate=self.module.up(x), input=self.module.gate(x)))


class Processor:
    def __call__(self, module, x, angles):
        heads = x.unflatten(2, (module.heads, -1))
        query, key = module.norm_q(heads), module.norm_k(heads)
        if angles is not None:
            cos, sin = angles.cos()[:, None], angles.sin()[:, None]
            query, key = (
                y * cos + torch.cat([-y[..., 4:], y[..., :4]], -1) * sin for y in (query, key)
            )
        heads_first = (y.transpose(1, 2) for y in (query, key, heads))
        return functional.scaled_dot_product_attention(*heads_first)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.processor = 2, Processor()
        self.norm_q, self.norm_k = nn.RMSNorm(8, 1e-6), nn.RMSNorm(8, 1e-6)

    def forward(self, hidden_states, angles=None):
        return self.processor(self, hidden_states, angles)


@pytest.fixture
def listed(monkeypatch):
    """Lists a class of this file in the table of fusions, and optimizes a copy of a model."""

    def optimized(model, **entries):
        for name, entry in entries.items():
            monkeypatch.setitem(family_table("fusions"), f"{__name__}.{name}", entry)
        return optimize(copy.deepcopy(model), platform="planted")

    with planted(*fused_kernels(), graph_capture=True):
        yield optimized


def test_a_block_is_compared_with_its_forward_once_and_then_fused(listed):
    stock = GatedBlock()
    fast = listed(stock, GatedBlock=GatedFusion)
    for _ in range(3):
        assert error(fast(X), stock(X)) < 1e-6
    assert calls_besides_linear(fast) == {"swiglu": 4}


def test_a_wrong_fusion_is_never_used(listed):
    stock = GatedBlock()
    fast = listed(stock, GatedBlock=SwappedFusion)
    for _ in range(2):
        assert torch.equal(fast(X), stock(X))
    assert "its own forward computes the block differently" in explain(fast)


def test_an_entry_matches_neither_a_subclass_nor_a_namesake_of_a_stock_class(listed):
    for name in ("Subclass", "WanTransformerBlock"):
        fast = listed(type(name, (GatedBlock,), {})(), GatedBlock=GatedFusion)
        fast(X)
        assert not calls_besides_linear(fast)


def test_a_processors_rope_is_fused_into_its_norms(listed):
    def read(angles, text):
        return RotaryTables(angles.cos()[None], angles.sin()[None], interleaved=False), None

    stock, angles = models.shaken(Mixer()), torch.randn(6, 4).repeat(1, 2)
    fast = listed(stock, Processor=RotaryReader("angles", read))
    assert error(fast(X, angles), stock(X, angles)) < 1e-5
    assert calls_besides_linear(fast)["rope"] == 4  # Half of them for the comparison.
    assert not calls_besides_linear(fast)["not routed"]


def test_a_model_is_replayed_with_the_layers_of_its_own_package(listed):
    stock = GatedBlock().eval()
    fast = listed(stock, GatedBlock=GraphReplay)
    for x in torch.randn(4, 3, 16):
        assert torch.equal(fast(x), stock(x))
    assert calls_besides_linear(fast)["replayed"] == 2


class OwnTransformer(diffusers.WanTransformer3DModel):
    pass


class OwnPipeline:
    pass


def test_step_caches_read_a_transformers_traits(monkeypatch):
    with torch.device("meta"):
        components = {"transformer": OwnTransformer(num_layers=2)}
        stock = {"transformer": pipelines.wan_transformer(in_channels=36)}
    sea, first_block = StepCache("sea_cache"), StepCache("first_block_cache")
    with pytest.raises(InputError, match="serves only"):
        limits.check(sea, OwnPipeline, components)

    table, name = family_table("step_caches"), f"{__name__}.OwnTransformer"
    support = SeaCacheSupport(title="Mine", pipelines=(f"{__name__}.OwnPipeline",))
    monkeypatch.setitem(table, name, StepCacheTraits(sea_cache=support))
    limits.check(sea, OwnPipeline, components)
    with pytest.raises(InputError, match="noise level"):
        limits.check(sea, diffusers.WanPipeline, components)
    with pytest.raises(InputError, match="text-to-video models and Mine"):
        limits.check(sea, diffusers.WanPipeline, stock)

    limits.check(first_block, OwnPipeline, components)
    monkeypatch.setitem(table, name, StepCacheTraits(between_blocks=("rope",)))
    with pytest.raises(InputError, match="`rope` changes the hidden states"):
        limits.check(first_block, OwnPipeline, components)


def test_the_tables_import_no_model_library():
    program = """
import sys, torch, omni_core
from omni_core.plugin.families import family_table
omni_core.optimize(torch.nn.Conv2d(4, 4, 3))
assert all(map(family_table, ("fusions", "ulysses_plans", "cfg_plans", "step_caches")))
assert not {"diffusers", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
