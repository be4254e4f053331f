"""Measures framework overhead: the share of a request's wall time with no thread in stock code.

Both times come from the same run, so the machine's noise all but cancels.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from time import perf_counter
from typing import Any

from omni_core.plugin import OmniError


class StockClock:
    """A StockClock adds up the time in which any thread's innermost watched call is stock code."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_change = 0.0
        self._lock = threading.Lock()
        self._threads_in_stock: set[int] = set()

    def watch(self, owner: Any, name: str, is_stock: bool) -> None:
        """Patches a function, so that its calls count as stock code, or as omni's."""
        function = _function_of(owner, name)

        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            was_stock = self._switch(is_stock)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(was_stock)

        setattr(owner, name, watched)

    def watch_block(self, owner: Any, name: str) -> None:
        """Patches a context manager, so that all of each of its `with` blocks counts as omni's."""
        manager = _function_of(owner, name)

        @contextmanager
        def watched(*args: Any, **kwargs: Any) -> Iterator[Any]:
            was_stock = self._switch(False)
            try:
                with manager(*args, **kwargs) as value:
                    yield value
            finally:
                self._switch(was_stock)

        setattr(owner, name, watched)

    def _switch(self, is_stock: bool) -> bool:
        """Records where this thread now is, and returns whether it was in stock code."""
        with self._lock:
            now = perf_counter()
            if self._threads_in_stock:
                self.seconds += now - self._last_change
            self._last_change = now
            thread = threading.get_ident()
            was_stock = thread in self._threads_in_stock
            if is_stock:
                self._threads_in_stock.add(thread)
            else:
                self._threads_in_stock.discard(thread)
            return was_stock


def _function_of(owner: Any, name: str) -> Any:
    # `hasattr` would not do: every class has the `__call__` that constructs it.
    if name not in dir(owner):
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise OmniError(
            f"The benchmark watches {owner_name}.{name}, which does not exist. "
            "Correct the name in the family's benchmark case."
        )
    return getattr(owner, name)
