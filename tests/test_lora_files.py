"""LoRA files become the right edits of weights, or are refused."""

import pytest
import torch
from torch import nn

from omni_core.adapters.library import Library
from omni_core.config.lora import parse_loras
from support import models
from support.loras import save_lora


def deltas(components, loras, converter=None, **options):
    """What the edits add to each parameter."""
    found = {}
    for home, edits in Library(components, converter, **options).edits(parse_loras(loras)).items():
        parameters = components[home].named_parameters(remove_duplicate=False)
        shapes = {name.replace("_orig_mod.", ""): value.shape for name, value in parameters}
        found[home] = {name: torch.zeros(shapes[name]) for name in edits}
        for name, edit in edits.items():
            edit.apply(found[home][name])
    return found


def modules(pipeline):
    return {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}


@pytest.mark.parametrize("form", ["peft", "kohya", "comfy"])
def test_every_format_gives_the_same_change(form, tmp_path):
    components = modules(models.stable_diffusion_pipeline())
    expected = save_lora(tmp_path / "reference", components)
    save_lora(tmp_path / "lora", components, form=form)
    torch.testing.assert_close(deltas(components, tmp_path / "lora"), expected)
