"""The conformance suite must be able to fail, and `omni conform` must say what it ran on."""

import json
import re
import sys
from dataclasses import replace

import pytest
import torch

from omni_core.kernels import reference
from omni_core.testing import kernels
from omni_core.testing.subject import Subject
from support import omni, plugin_source, run
from support.planted import attention_kernel, fused_kernels, planted

right = reference.attention
BUFFER = torch.empty(1 << 20)


def has_mask(call, dtype):
    return call.mask is not None and call.mask.dtype == dtype


def top_left(call):
    if not call.causal:
        return right(call)
    stop = torch.arange(1, call.query.shape[1] + 1).expand(len(call.query), -1)
    return right(replace(call, intervals=replace(call.intervals, stop=stop)))


def ignores_spans(call):
    if call.intervals is None:
        return right(call)
    queries, keys = call.query.shape[1], call.key.shape[1]
    stop = call.intervals.stop.minimum(torch.arange(keys - queries + 1, keys + 1))
    return right(replace(call, intervals=replace(call.intervals, stop=stop)))


def reuses_its_buffer(call):
    output = right(call)
    return BUFFER[: output.numel()].view(output.shape).copy_(output)


def spoils_one_row_of_a_long_call(call):
    output = right(call).clone()
    output[:, 2048:2049] = 0
    return output


def inverts_the_mask(call):
    return right(replace(call, mask=~call.mask) if has_mask(call, torch.bool) else call)


def casts_an_additive_mask(call):
    return right(replace(call, mask=call.mask.bool()) if has_mask(call, torch.float32) else call)


def changes_its_input(call):
    output = right(call)
    call.key.zero_()
    return output


def check(kernel):
    with planted(kernel) as selector:
        return kernels.check(kernel.operator, kernel.name, Subject(selector.backend, selector))


def attention(function):
    features = {"intervals", "bool_mask", "additive_mask", "grouped_heads"}
    return attention_kernel(function, features=features, max_head_dim=24)


def test_a_right_kernel_passes():
    assert check(attention(right)) == "21 cases"


@pytest.mark.parametrize(
    ("wrong", "caught_by"),
    [
        (lambda call: right(replace(call, mask=None)), "boolean mask"),
        (inverts_the_mask, "boolean mask"),
        (casts_an_additive_mask, "additive mask"),
        (top_left, "causal, fewer queries"),
        (ignores_spans, "spans"),
        (reuses_its_buffer, ".* did not outlive"),
        (changes_its_input, ".* changed an input"),
        (spoils_one_row_of_a_long_call, "long"),
        (lambda call: right(replace(call, scale=1.0)), "full"),
        (lambda call: right(call).double(), ".* its output is"),
    ],
)
def test_a_planted_fault_is_caught(wrong, caught_by):
    with pytest.raises(AssertionError, match=f"^{caught_by}"):
        check(attention(wrong))


@pytest.mark.parametrize(
    ("operator", "changes"),
    [
        ("rms_norm", lambda call: {"weight": None}),
        ("rms_norm", lambda call: {"epsilon": 0.0}),
        ("rope", lambda call: {"interleaved": False}),
        ("rope", lambda call: {"cos": call.cos[:1]}),
        ("swiglu", lambda call: {"gate": call.input, "input": call.gate}),
        ("scaled_residual", lambda call: {"scale": call.scale[:1]}),
        ("group_norm_silu", lambda call: {"norm": replace(call.norm, groups=1)}),
        ("group_norm_silu", lambda call: {"dtype": call.input.dtype}),
    ],
)
def test_a_wrong_fused_operator_is_caught(operator, changes):
    (kernel,) = (kernel for kernel in fused_kernels() if kernel.name == operator)
    function = kernel.load()
    assert check(kernel) == "36 cases"
    with pytest.raises(AssertionError, match=r"relative error|its output is"):
        check(replace(kernel, load=lambda: lambda call: function(replace(call, **changes(call)))))


def test_a_kernel_cannot_pass_by_declining():
    picky = replace(
        attention(right), declines=lambda problem: "no" if "intervals" in problem.features else None
    )
    with pytest.raises(AssertionError, match=r"declined every case with \['intervals'\]"):
        check(picky)


WRONG_BACKEND = """
def kernels():
    import torch
    from omni_core.api import Kernel, Limits

    limits = Limits(dtypes={torch.float32}, max_head_dim=64)
    zeros = lambda: lambda call: torch.zeros_like(call.query)
    return [
        Kernel(name="toy.zeros", operator="attention", load=zeros, limits=limits),
        Kernel(name="toy.absent", operator="attention", load=lambda: 1 / 0, limits=limits),
    ]
"""


def test_the_command_fails_a_wrong_backend(install_plugin):
    install_plugin("toy", plugin_source("toy", WRONG_BACKEND))
    done = omni("conform", "toy", "--json")
    statuses = {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 1
    assert statuses["attention/toy.zeros"] == statuses["pipeline/flux"] == "failed"
    assert (statuses["attention/toy.absent"], statuses["contract/record"]) == ("not run", "passed")


def test_the_command_fails_when_no_kernel_could_be_checked(install_plugin):
    install_plugin("toy", plugin_source("toy", WRONG_BACKEND.replace("=zeros", "=lambda: 1 / 0")))
    done = omni("conform", "toy")
    assert (done.returncode, "0 failed, 2 not run" in done.stdout) == (1, True)
    assert "not exercised  pipeline/llama: it called none of the backend's kernels" in done.stdout


def test_a_kernel_for_an_unknown_operator_is_refused(install_plugin):
    install_plugin("toy", plugin_source("toy", WRONG_BACKEND.replace('"attention"', '"atention"')))
    done = omni("conform", "toy")
    assert done.returncode == 1
    assert re.search("unknown operator, 'atention'.* attention, .*vae_decode", done.stderr)


def test_a_check_that_calls_none_of_the_backends_kernels_is_no_evidence(install_plugin, tmp_path):
    install_plugin("toy", plugin_source("toy", WRONG_BACKEND.replace("=64", "=1")))
    (tmp_path / "test_toy.py").write_text("""
from omni_core.testing import BackendConformance

class TestToy(BackendConformance):
    backend = "toy"
""")
    done = run([sys.executable, "-m", "pytest", "-q", "-rs", "-k", "llama"], tmp_path, {})
    assert "1 skipped" in done.stdout
    assert "not exercised: it called none of the backend's kernels" in done.stdout


def test_the_subclass_has_strict_expected_failures(install_plugin, tmp_path):
    install_plugin("toy", plugin_source("toy", WRONG_BACKEND))
    (tmp_path / "test_toy.py").write_text("""
from omni_core.testing import BackendConformance

class TestToy(BackendConformance):
    backend = "toy"
    expected_failures = {"attention/toy.zeros": "unfinished", "contract/record": "not so"}

class TestOptional(TestToy):
    optional_kernels = ("toy.absent",)
""")
    chosen = "(TestToy and (zeros or record)) or absent"
    done = run([sys.executable, "-m", "pytest", "-q", "-k", chosen], tmp_path, {})
    assert "2 failed, 1 skipped" in done.stdout
    assert "1 xfailed" in done.stdout


def test_a_stand_in_labels_its_report():
    done = omni("conform", "npu", "--stand-in", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["evidence"]) == (0, "simulated")
    assert {check["status"] for check in report["checks"]} == {"passed"}
    assert "SIMULATED device, which is not hardware" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["cuda"], 1, "Backend 'cuda' .* is not usable"),
        (["cdua"], 2, "Did you mean 'cuda'"),
        (["cpu", "--stand-in"], 2, "no tests/stand_in.py in the source of omni-cpu"),
        (["cpu", "--stand-in-file", "nowhere.py"], 2, "is not a file"),
        (["cpu", "--platform", "cuda"], 2, "another backend"),
        (["cpu", "--timeout", "0"], 2, "--timeout must be over 0"),
        ([], 2, "Name either a backend, or a family"),
        (["cpu", "--family", "flux"], 2, "Name either a backend, or a family"),
        (["--family", "flx"], 2, "Did you mean 'flux'"),
    ],
)
def test_the_command_refuses(arguments, status, message):
    done = omni("conform", *arguments, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (status, "")
    assert re.search(message, done.stderr)
