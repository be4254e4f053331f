"""Counts the host's work in a denoiser's step. `omni bench host-time` times the same steps."""

import pytest
from torch.overrides import TorchFunctionMode

from omni_core.api import Kernel, Limits
from omni_core.bench import host_time
from omni_core.families.flux.benchmark_host_time import WORKLOAD as FLUX
from omni_core.families.stable_diffusion.benchmark_host_time import WORKLOAD as SDXL


@pytest.mark.parametrize(
    ("workload", "kernel_calls", "most"),
    [
        (SDXL, {"attention": 140, "group_norm_silu": 34}, 0.95),
        (FLUX, {"attention": 57, "rope": 152}, 1.5),  # Its kernels' calls save many launches.
    ],
    ids=["sdxl", "flux"],
)
def test_an_optimized_step_makes_few_calls(workload, kernel_calls, most, monkeypatch):
    with host_time.step_pair(workload) as pair:
        assert pair.error < 1e-4
        assert kernel_calls.items() <= pair.kernel_calls.items()
        pair.steps["omni"]()
        monkeypatch.setattr(TorchFunctionMode, "__enter__", lambda mode: pytest.fail("a mode"))
        calls = {name: host_time.function_calls(step) for name, step in pair.steps.items()}
    assert calls["omni"] <= most * calls["stock"], calls


def test_dry_kernels_take_over_once_the_outputs_are_compared():
    calls = []

    def launch(call):
        calls.append(call)
        return call.input

    dry = Kernel(name="dry", operator="rope", load=lambda: launch, limits=Limits(dtypes=set()))
    with host_time.step_pair(FLUX, [dry]) as pair:
        assert pair.error < 1e-4
        assert not calls
        pair.steps["omni"]()
    assert len(calls) == 152
