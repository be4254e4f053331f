"""Checks an offload strategy, and with it the platform's streams, events and pinned memory."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from omni_core.config.offload import ROLES, Offload
from omni_core.integrations.optimize import optimize
from omni_core.internals.torch_modules import has_forward_hooks
from omni_core.kernels.tolerances import difference
from omni_core.planning.offload_options import OffloadCandidates
from omni_core.testing.subject import Subject, UnavailableError, expect, failing_as
from omni_core.weights.offload.choice import ABILITIES, OffloadContext, is_removable
from omni_core.weights.offload.structure import declared_strategies

_CALLS = 3  # Only later calls find their first block prefetched.
_WIDTH = 64


def check(name: str, subject: Subject) -> str:
    """Checks that a model gives the same output under a strategy as it does resident."""
    torch.default_generator.manual_seed(0)
    stock, run = _tiny_transformer(subject.device)
    backend = subject.record.name
    components = {"transformer": stock}
    context = OffloadContext(
        components=components, platform=subject.platform, declared=declared_strategies(stock)
    )
    offload = Offload(mode=name, components=ROLES)
    strategy = context.strategy(offload)
    unknown_abilities = sorted(set(strategy.abilities) - set(ABILITIES))
    expect(not unknown_abilities, f"{unknown_abilities} are not among {', '.join(ABILITIES)}")
    if reason := context.obstacle(offload):
        raise UnavailableError(f"it refuses the tiny model: {reason}")
    memory = OffloadCandidates(context, copied=components).memory(offload)
    if memory is not None:
        sizes = [memory.resident_bytes, *memory.running_bytes.values()]
        expect(min(sizes) >= 0 and memory.peak_bytes > 0, f"its estimate is {memory}")

    resident = optimize(copy.deepcopy(stock).to(subject.device), platform=backend)
    expected = run(resident)
    offloaded = optimize(copy.deepcopy(stock), platform=backend, offload=name)

    def expect_output(step: str, wanted: Tensor) -> None:
        with failing_as(step):
            fault = difference(run(offloaded), wanted)
            expect(not fault, f"it differs from the resident model: {fault}")

    for call in range(_CALLS):
        expect_output(f"call {call + 1}", expected)
    covered = ["equal to resident"]

    if "lora" in strategy.abilities:
        with tempfile.TemporaryDirectory() as folder:
            lora = _save_lora(Path(folder))
            optimize(offloaded, platform=backend, lora=lora)
            expect_output("with a LoRA", run(optimize(resident, platform=backend, lora=lora)))
            optimize(offloaded, platform=backend, lora=False)
        covered.append("switches LoRAs")

    if is_removable(strategy):
        with failing_as("uninstall"):
            optimize(offloaded, platform=backend, offload=False)
            _expect_restored(offloaded, stock, resident)
        optimize(offloaded, platform=backend, offload=name)
        expect_output("installed again", expected)
        covered.append("uninstalls")
    return ", ".join(covered)


def _tiny_transformer(device: torch.device) -> tuple[Any, Callable[[Any], Tensor]]:
    """Returns a denoiser with two blocks, and a function that runs it on fixed inputs."""
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(
        num_attention_heads=1,
        attention_head_dim=_WIDTH,
        num_layers=2,
        sample_size=8,
        num_embeds_ada_norm=4,
    )
    latents = torch.randn(1, 4, 8, 8).to(device)
    timestep = label = torch.tensor([1], device=device)
    return model.eval(), lambda denoiser: denoiser(latents, timestep, label).sample


def _save_lora(folder: Path) -> str:
    layer = "diffusion_model.transformer_blocks.1.attn1.to_v"
    factors = {
        f"{layer}.lora_A.weight": torch.randn(2, _WIDTH) / 4,
        f"{layer}.lora_B.weight": torch.randn(_WIDTH, 2) / 4,
    }
    save_file(factors, folder / "lora.safetensors")
    return str(folder / "lora.safetensors")


def _expect_restored(model: Any, stock: Any, resident: Any) -> None:
    """Fails unless a model has the stock weights again, and no more hooks than a resident one."""
    weights = model.state_dict()
    for name, weight in stock.state_dict().items():
        expect(torch.equal(weights[name].cpu(), weight), f"it did not restore {name}")
    for module, untouched in zip(model.modules(), resident.modules(), strict=True):
        has_stray_hook = has_forward_hooks(module) and not has_forward_hooks(untouched)
        expect(not has_stray_hook, f"it left a hook on a {type(module).__name__}")
