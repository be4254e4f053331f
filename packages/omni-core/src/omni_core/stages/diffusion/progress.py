"""Reports a pipeline's steps. Many pipelines take no callback, but all ask for a progress bar."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

from omni_core.internals.pipeline_progress import separate_bar_registry
from omni_core.stages.diffusion.overrides import overriding


class LoneBar(tqdm):  # type: ignore[type-arg]
    """A LoneBar is a base for progress bars that share no lock with other classes of bar.

    Ctrl-C can leave tqdm's shared lock held for ever, so each subclass gets its own.
    """

    monitor_interval = 0

    def __init_subclass__(cls) -> None:
        cls.set_lock(threading.RLock())
        separate_bar_registry(cls)  # The lock guards the registry, so they must go together.


class StepBar(LoneBar):
    """A StepBar draws nothing, and calls `report(step, total)` at the start and after each step."""

    def __init__(
        self,
        report: Callable[[int, int], None],
        iterable: Iterable[Any] | None = None,
        total: int | None = None,
        desc: str | None = None,
        leave: bool = False,
    ) -> None:
        """A pipeline with nested bars asks to `leave` the outer one, which counts no steps."""
        super().__init__(iterable, total=total, disable=True)
        self._report = report
        self._counts_steps = not leave
        self._steps = total or len(self)
        self.update(0)

    def __iter__(self) -> Any:
        for item in self.iterable:
            yield item
            self.update()

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        if self._counts_steps:
            self._report(int(self.n), self._steps)


def inner_pipelines(pipeline: Any) -> list[Any]:
    """Returns the pipelines that a combined one calls in turn, such as a prior and a decoder."""
    from diffusers import DiffusionPipeline

    return [value for value in vars(pipeline).values() if isinstance(value, DiffusionPipeline)]


@contextmanager
def reporting_steps(pipeline: Any, report: Callable[[int, int], None]) -> Iterator[None]:
    """Gives a `StepBar` to the pipeline, and to any that it calls, inside the `with` block."""
    with ExitStack() as stack:
        for each in (pipeline, *inner_pipelines(pipeline)):
            stack.enter_context(overriding(each, "progress_bar", partial(StepBar, report)))
        yield
