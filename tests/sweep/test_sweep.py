"""Each pipeline class matches stock, is refused before it runs, or is shown to fail in stock."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import diffusers
import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from omni_core import Omni
from omni_core.api import InputError, Progress
from support.runtime import eventually
from sweep import stock
from sweep.cases import all_cases

pytestmark = pytest.mark.sweep

SEED = 7
CASES = all_cases()


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


@each([case for case in CASES if not (case.refused or case.stock_fails)])
def test_it_matches_stock(case, tmp_path):
    with case.patched():
        pipeline, model = stock.two_copies(case, tmp_path)
        expected = expected_samples(case, pipeline)
        check_that_a_fault_would_show(case, expected)
        with Omni(model, **case.settings) as omni:
            for name, made in made_samples(omni, case.request()):
                assert stock.shapes(made) == stock.shapes(expected[name])
                distance = stock.distance(expected[name], made)
                assert distance <= case.tolerance, f"For {name!r} it is {distance} from stock."
            if "width" in case.request():
                check_the_next_width(omni, case.request())


def expected_samples(case, pipeline):
    """Returns stock's sample as "plain", and by name those with the seed or one input changed."""
    arguments = case.stock_arguments()
    samples = {
        "plain": stock.sample(case, pipeline, arguments, SEED),
        "seed": stock.sample(case, pipeline, arguments, SEED + 1),
    }
    for name, value in arguments.items():
        if (other := stock.changed(name, value)) is not None:
            samples[name] = stock.sample(case, pipeline, {**arguments, name: other}, SEED)
    return samples


def made_samples(omni, request):
    """Returns omni's samples, each with its name among the expected ones.

    It asks for two samples, and as they start, for others with another seed and another prompt.
    Whatever omni then puts in one batch, each sample must be what stock makes of it alone.
    """
    later = {"seed": {**request, "seed": SEED + 1}}
    if "prompt" in request:
        later["prompt"] = {
            **request,
            "seed": SEED,
            "prompt": stock.changed("prompt", request["prompt"]),
        }
    futures = {}

    def send_later_requests(*_):
        for name in sorted(later.keys() - futures.keys()):
            futures[name] = threads.submit(omni.generate, **later[name])
            eventually(lambda: len(omni._stage._batcher._waiting) >= len(futures))

    with ThreadPoolExecutor() as threads, ExitStack() as hooks:
        for component in omni._stage.components.values():
            if isinstance(component, torch.nn.Module):
                hooks.enter_context(component.register_forward_pre_hook(send_later_requests))
        [result] = omni.generate(**request, seed=SEED, n=2)
    samples = list(zip(("plain", "seed"), stock.samples_of(result, 2), strict=True))
    for name, future in futures.items():
        samples.append((name, *stock.samples_of(future.result()[0], 1)))
    return samples


def check_the_next_width(omni, request):
    """Asks for wider results until one is made. None may be refused after the work is done."""
    for width in (request["width"] + 2**power for power in range(7)):
        steps = 0
        try:
            for chunk in omni.stream(**{**request, "width": width}, seed=SEED):
                steps = chunk.step if isinstance(chunk, Progress) else steps
        except InputError as error:
            assert not steps, f"A width of {width} was refused too late: {error}"  # noqa: PT017
        else:
            return


def check_that_a_fault_would_show(case, expected):
    """Checks that stock's result has detail, and depends on its seed and on each of its inputs."""
    first = expected["plain"]
    assert first, "Stock made nothing that the sweep knows how to read."
    for kind, values in first.items():
        if kind == "audio":
            assert values.std() > 1e-6, "Stock's sound is silent."
        else:
            assert np.isin(values, (0, 255)).mean() < 0.75, "Stock's pixels are saturated."
            assert values.std(axis=(1, 2)).max() > 4, "Stock's pixels are flat."
    distances = {name: stock.distance(first, other) for name, other in expected.items()}
    unaffected_by = {name for name in distances if distances[name] <= 2 * case.tolerance} - {
        "plain"
    }
    assert unaffected_by == set(case.unaffected_by), f"Stock ignores {sorted(unaffected_by)}."


@each([case for case in CASES if case.refused])
def test_it_is_refused_before_it_runs(case, tmp_path):
    stock.save(case, tmp_path)
    called = []

    def record(module, _):
        if isinstance(module, diffusers.ModelMixin):
            called.append(type(module).__name__)

    with (
        register_module_forward_pre_hook(record),
        pytest.raises(InputError, match=re.escape(case.refused)),
        Omni(str(tmp_path), **case.settings) as omni,
    ):
        omni.generate(**case.request(), seed=SEED)
    assert not called


@each([case for case in CASES if case.stock_fails])
def test_stock_itself_fails(case, tmp_path):
    def run_stock():
        pipeline, _ = stock.two_copies(case, tmp_path)
        stock.sample(case, pipeline, case.stock_arguments(), SEED)

    with pytest.raises(Exception, match=re.escape(case.stock_fails)):
        run_stock()
