"""Reports a pipeline's steps. Many pipelines take no callback, but all ask for a progress bar."""

import threading
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

from tqdm import tqdm


class LoneBar(tqdm):  # type: ignore[type-arg]
    """Each subclass has its own lock: Ctrl-C can leave tqdm's shared one held for ever."""

    monitor_interval = 0

    def __init_subclass__(cls) -> None:
        cls.set_lock(threading.RLock())
        setattr(cls, "_instances", WeakSet())  # noqa: B010 - The lock guards it.


class StepBar(LoneBar):
    """Draws nothing, and calls `report(step, total)` at the start and after each step."""

    def __init__(
        self,
        report: Callable[[int, int], None],
        iterable: Iterable[Any] | None = None,
        total: int | None = None,
    ) -> None:
        super().__init__(iterable, total=total, disable=True)
        self._report = report
        self._steps = total or len(self)
        report(0, self._steps)

    def __iter__(self) -> Any:
        for item in self.iterable:
            yield item
            self.update()

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._report(int(self.n), self._steps)
