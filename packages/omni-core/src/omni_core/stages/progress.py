"""Reports a pipeline's steps. Many pipelines take no callback, but all ask for a progress bar."""

from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm


class StepBar(tqdm):  # type: ignore[type-arg]
    """Draws nothing, and calls `report(step, total)` at the start and after each step."""

    monitor_interval = 0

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
