"""The clock that tells the stock code's time from omni's."""

from contextlib import contextmanager

import pytest

from omni_core.bench import overhead
from omni_core.plugin import OmniError


class Work:
    now = 0

    def ours(self):
        self.now += 2

    @contextmanager
    def aside(self):
        self.now += 100
        yield

    def stock(self):
        self.now += 10
        self.ours()
        with self.aside():
            self.now += 1000
        self.now += 20


def test_the_clock_counts_only_time_in_the_stock_code(monkeypatch):
    work, clock = Work(), overhead.StockClock()
    clock.watch(work, "stock", is_stock=True)
    clock.watch(work, "ours", is_stock=False)
    clock.watch_block(work, "aside")
    monkeypatch.setattr(overhead, "perf_counter", lambda: work.now)
    work.ours()
    work.stock()
    assert (clock.seconds, work.now) == (30, 1134)


@pytest.mark.parametrize("owner", [Work, Work()])
@pytest.mark.parametrize("name", ["renamed", "__call__"])
def test_a_missing_function_is_an_error(owner, name):
    with pytest.raises(OmniError, match=f"Work.{name}, which does not exist"):
        overhead.StockClock().watch(owner, name, is_stock=True)
