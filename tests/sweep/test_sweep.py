"""Each pipeline class matches stock, is refused before it runs, or is shown to fail in stock."""

import re

import diffusers
import numpy as np
import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

from omni_core import Omni
from omni_core.api import InputError
from sweep import stock
from sweep.cases import all_cases

pytestmark = pytest.mark.sweep

SEED = 7
CASES = all_cases()


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


@each([case for case in CASES if not (case.refused or case.stock_fails)])
def test_it_matches_stock(case, tmp_path):
    stock.save(case, tmp_path)
    pipeline = stock.load(case, tmp_path)
    arguments = case.stock_arguments()
    expected = [stock.sample(case, pipeline, arguments, seed) for seed in (SEED, SEED + 1)]
    check_that_a_fault_would_show(case, pipeline, expected)

    # Two samples may share a batch, in which each must still be what its seed gives alone.
    with Omni(str(tmp_path), **case.settings) as omni:
        [result] = omni.generate(**case.request(), seed=SEED, n=2)
    for index, made in enumerate(stock.samples_of(result, 2)):
        assert stock.shapes(made) == stock.shapes(expected[index])
        distance = stock.distance(expected[index], made)
        assert distance <= case.tolerance, f"Sample {index} is {distance} from stock's."


def check_that_a_fault_would_show(case, pipeline, expected):
    """Checks that stock's result has detail, and depends on its seed and on each of its inputs."""
    first, second = expected
    assert first, "Stock made nothing that the sweep knows how to read."
    for kind, values in first.items():
        if kind == "audio":
            assert values.std() > 1e-6, "Stock's sound is silent."
        else:
            assert np.isin(values, (0, 255)).mean() < 0.75, "Stock's pixels are saturated."
            assert values.std(axis=(1, 2)).max() > 4, "Stock's pixels are flat."
    arguments = case.stock_arguments()
    others = {"seed": second}
    for name, value in arguments.items():
        if (other := stock.changed(name, value)) is not None:
            others[name] = stock.sample(case, pipeline, {**arguments, name: other}, SEED)
    least = 2 * case.tolerance
    unaffected_by = {name for name in others if stock.distance(first, others[name]) <= least}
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
        stock.save(case, tmp_path)
        stock.sample(case, stock.load(case, tmp_path), case.stock_arguments(), SEED)

    with pytest.raises(Exception, match=re.escape(case.stock_fails)):
        run_stock()
