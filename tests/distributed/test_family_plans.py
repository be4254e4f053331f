"""A family from another package plans for its own classes, which are not diffusers'."""

import re
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional

from omni_core import optimize
from omni_core.api import InputError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.distributed import parallel
from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.ulysses_plans import Cut, Join, UlyssesPlan, self_attention
from omni_core.plugin.families import family_table
from support import error


class SelfAttention(nn.Module):
    def forward(self, x):
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads)
        return attended.transpose(1, 2).flatten(2)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.head, self.shapes = SelfAttention(), nn.Linear(16, 16), []

    def forward(self, latents):
        self.shapes.append(tuple(latents.shape))
        return self.head(latents + self.attention(latents))


class Pipeline:
    pass


ULYSSES = {
    f"{__name__}.Denoiser": UlyssesPlan(
        attention={"attention": self_attention("latents")},
        cuts={"": {"latents": Cut(1)}, "head": Join(1)},
        joined_stream="latents",
    )
}
CFG = {re.escape(f"{__name__}.Pipeline"): CfgPlan(title="Mine", batched_arguments=("latents",))}


def _divided(mesh):
    torch.manual_seed(0)
    model, latents = Denoiser(), torch.randn(2, 7, 16)
    expected = model(latents)
    components = {"transformer": optimize(model, platform="cpu")}
    with (
        patch.dict(family_table("ulysses_plans"), ULYSSES),
        patch.dict(family_table("cfg_plans"), CFG),
    ):
        parallel.check(mesh.parallel, resolve({}), Pipeline, components)
        parallel.install(Pipeline(), components, mesh)
    assert error(model(latents), expected) < 1e-5
    return model.shapes[-1]


def test_each_rank_gets_its_share_of_the_tokens_or_of_the_batch(two_ranks):
    assert two_ranks.run(_divided, ulysses=2) == [(2, 4, 16), (2, 3, 16)]
    assert two_ranks.run(_divided, cfg=2) == [(1, 7, 16)] * 2


@pytest.mark.parametrize(
    ("degrees", "table", "plans", "listed"),
    [
        ({"ulysses": 2}, "ulysses_plans", ULYSSES, r"\.Denoiser"),
        ({"cfg": 2}, "cfg_plans", CFG, "Mine"),
    ],
)
def test_a_refusal_lists_what_the_tables_hold(degrees, table, plans, listed):
    other = type("Other", (Pipeline,), {})
    with patch.dict(family_table(table), plans), pytest.raises(InputError, match=listed):
        parallel.check(Parallel(**degrees), resolve({}), other, {"transformer": nn.Identity()})
