"""On the simulated device, conformance notices a misplaced tensor. On the host it cannot."""

import json

import pytest
import torch

from omni_core.api import SwiGlu
from omni_core.cli import conform
from omni_core.cli.parser import build_parser
from omni_core.testing import suite
from omni_core.testing.subject import open_subject
from support import plugin_source
from support.docs import ROOT

pytestmark = pytest.mark.simulated

KERNELS = """
def kernels():
    import torch
    from omni_core.api import Kernel, Limits

    def right(call):
        import toy_library
        return toy_library.swiglu(call.input, call.gate)

    def makes_a_host_tensor(call):
        return right(call) * torch.ones(call.input.shape[-1])

    def hands_over_a_host_tensor(call):
        import toy_library
        return toy_library.swiglu(call.input, call.gate.cpu())

    def returns_a_host_tensor(call):
        return right(call).cpu()

    functions = right, makes_a_host_tensor, hands_over_a_host_tensor, returns_a_host_tensor
    return [
        Kernel(name=f"toy.{function.__name__}", operator="swiglu",
               load=lambda function=function: function, limits=Limits(dtypes={torch.float32}))
        for function in functions
    ]
"""
LIBRARY = """
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from omni_toy_plugin import BACKEND

ToyPlatform = type(BACKEND.factory())

def swiglu(x, gate):
    return torch.from_numpy(x.numpy() * (gate * gate.sigmoid()).numpy())
"""
SIMULATED = """
from omni_core.testing.simulated import as_kernel, on_simulated_device

@contextmanager
def stand_in():
    sys.modules["toy_library"] = SimpleNamespace(swiglu=as_kernel(swiglu))
    yield on_simulated_device(ToyPlatform, "toy1")
    del sys.modules["toy_library"]
"""
ON_THE_HOST = """
@contextmanager
def stand_in():
    class StandIn(ToyPlatform):
        device_type = "cpu"

    sys.modules["toy_library"] = SimpleNamespace(swiglu=swiglu)
    yield StandIn()
    del sys.modules["toy_library"]
"""


@pytest.fixture
def conform_with(install_plugin, tmp_path, monkeypatch, capsys):
    """Runs `omni conform` on the toy's kernels alone. Gives the status, report and table."""
    install_plugin("toy", plugin_source("toy", KERNELS, device_type='"toy"'))
    monkeypatch.setenv("OMNI_PLATFORM", "toy")  # The command sets this, so it must be put back.
    kernel_checks = [check for check in suite.checks("toy") if check.kernel]
    monkeypatch.setattr(suite, "checks", lambda *arguments: kernel_checks)

    def run(stand_in):
        (file := tmp_path / "stand_in.py").write_text(LIBRARY + stand_in)
        words = ["conform", "toy", "--stand-in-file", str(file), "--json", "--debug"]
        status = conform.run(build_parser().parse_args(words))
        output = capsys.readouterr()
        return status, json.loads(output.out), output.err

    return run


def test_a_misplaced_tensor_fails_conformance(conform_with):
    status, report, table = conform_with(SIMULATED)
    assert (status, report["evidence"], report["architecture"]) == (1, "simulated", "toy1")
    assert "SIMULATED device, which is not hardware" in table
    checks = {check["kernel"]: check for check in report["checks"]}
    assert checks.pop("toy.right")["status"] == "passed"
    assert {check["status"] for check in checks.values()} == {"failed"}
    assert "sim:0 and cpu, in mul" in checks["toy.makes_a_host_tensor"]["detail"]
    assert "sim:0 and cpu, in swiglu" in checks["toy.hands_over_a_host_tensor"]["detail"]
    assert "'cpu')" in checks["toy.returns_a_host_tensor"]["detail"]


def test_a_stand_in_on_host_tensors_runs_and_says_what_it_cannot_check(conform_with):
    status, report, table = conform_with(ON_THE_HOST)
    assert (status, report["evidence"]) == (0, "stand-in")
    assert [check["status"] for check in report["checks"]] == ["passed"] * 4
    assert "a tensor on the wrong device goes unnoticed" in table


def test_a_triton_kernel_is_one_launch_that_refuses_host_tensors(simulated):
    x = torch.randn(3, 8)
    call = SwiGlu(input=x.to(simulated.device), gate=x.to(simulated.device))
    with open_subject("cuda", ROOT / "packages/omni-cuda/tests/stand_in.py") as subject:
        swiglu = subject.selector.named("swiglu", "triton.swiglu").load()
        replay, output = subject.platform.capture(lambda: swiglu(call))
        with simulated.counting() as counts:
            replay()
        assert (counts.replayed.total(), counts.waits.total(), counts.downloads) == (1, 0, 0)
        torch.testing.assert_close(output.cpu(), x * torch.nn.functional.silu(x))
        with pytest.raises(RuntimeError, match="same device"):
            swiglu(SwiGlu(input=call.input, gate=x))
