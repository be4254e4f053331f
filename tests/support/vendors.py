"""Helpers for the vendor packages' tests."""

import ast
import inspect
import runpy
import subprocess
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from omni_core.api import Linear
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.fused import fused_problem
from omni_core.kernels.platforms import substitute
from omni_core.kernels.selection import Selector
from omni_core.testing.linear_cases import random_weight
from omni_core.testing.paged_steps import PagedChunk, exact_attention, paged_call
from support import error, oracle, stand_ins

ROOT = Path(__file__).parents[2]


@cache
def stand_in_of(test_file):
    return runpy.run_path(str(Path(test_file).with_name("stand_in.py")))


@contextmanager
def standing_in(backend, test_file, *args, **options):
    """As users run it, with the check on first use. Its tensors are the host's."""
    stand_in = stand_in_of(test_file)["stand_in"]
    with stand_ins.on_host_tensors(), stand_in(*args, **options) as platform:
        selector = Selector(replace(backend, device_type="cpu"), platform)
        with substitute(selector):
            yield selector


def route(selector, dtype=torch.bfloat16, queries=40, keys=None, dim=64, kernel=None, **options):
    """Checks one call's numbers. Returns the kernel that ran, and the others' reasons."""
    q = torch.randn(2, queries, 1, dim).to(dtype)
    k, v = torch.randn(2, 2, keys or queries, 1, dim).to(dtype)
    output, choice = AttentionRequest(q, k, v, **options).run(selector, kernel)
    names = {"spans": "full_attn_spans", "padding": "key_padding"}
    exact = oracle.attention(q, k, v, **{names.get(name, name): x for name, x in options.items()})
    assert error(output, exact) < (1e-5 if dtype == torch.float32 else 1e-2)
    return choice.route.kernel, dict(choice.route.refusals)


def route_linear(selector, weight_format, outputs=16):
    """Checks one quantized product's numbers. Returns the kernel that ran, and others' reasons."""
    x, routes = torch.randn(2, 64).bfloat16(), []
    weight = random_weight(weight_format, outputs, 64)
    output = selector.run_linear(Linear(input=x, weight=weight), routes.append)
    assert error(output, weight.multiply(x.float())) < weight_format.product_tolerance
    return routes[0].kernel, dict(routes[0].refusals)


def route_paged(selector, layout, heads=(4, 2, 128), **options):
    """Checks one mixed step's numbers. Returns the kernel that ran, and the others' reasons."""
    call = paged_call(
        [PagedChunk(130, 1), PagedChunk(3, 9)], layout, heads, torch.bfloat16, **options
    )
    expected = exact_attention(call)[0]
    output, choice = selector.run(fused_problem(call), None, lambda kernel: call)
    assert error(output, expected) < 1e-2
    return choice.route.kernel, dict(choice.route.refusals)


def wheel(requirement):
    """The vendor's published wheel, downloaded and never installed."""
    folder = ROOT / ".tools/wheels" / requirement
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # Several workers may want it at once.
        if not any(folder.glob("*.whl")):
            platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 24, 28)]
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
            pip = [ROOT / "ci/pip", "download", *options, *platforms]
            subprocess.run([*pip, "--dest", folder, requirement], check=True)
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def assert_same_signature(stand_in, source):
    """Names, order and defaults."""
    body = ast.parse(source).body
    (real,) = (node.args for node in body if getattr(node, "name", "") == stand_in.__name__)
    constants = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
    defaults = [constants.get(ast.unparse(default), default) for default in real.defaults]
    ours = inspect.signature(stand_in).parameters
    assert list(ours) == [argument.arg for argument in real.args]
    assert stand_in.__defaults__ == tuple(map(ast.literal_eval, defaults))
    assert not any([real.kwonlyargs, real.vararg, real.kwarg])
