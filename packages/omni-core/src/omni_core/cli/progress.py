"""Draws the progress of `omni generate` on stderr."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from omni_core.api import Progress
from omni_core.stages.diffusion.progress import LoneBar

_TITLES = {"second": "Transcribing", "character": "Speaking"}
_AMOUNT_FORMAT = "{l_bar}{bar}| {n:.0f}/{total:.0f} {unit}s [{elapsed}<{remaining}]"


class _Bar(LoneBar):
    """It is a subclass only because each of those gets a lock of its own."""


class ProgressLine:
    """A ProgressLine adds up the progress of all the runs, and shows it on one line.

    A pipeline's stages may count in different units. Each has a bar, and the latest is shown.
    """

    def __init__(self, run_count: int, seed: int) -> None:
        self._run_count = run_count
        self._seed = seed
        self._latest: defaultdict[str, dict[int, Progress]] = defaultdict(dict)
        """By unit and then by run, the last report."""
        self._bars: dict[str, Any] = {}
        self._drawn: Any = None

    def update(self, progress: Progress, finished_runs: Collection[int]) -> None:
        """Takes a report, and draws its bar."""
        reports = self._latest[progress.unit]
        reports[progress.request] = progress
        # A run that has yet to report is taken to be as long as the others.
        expected_runs = self._run_count - len(set(finished_runs) - reports.keys())
        total = round(sum(each.total for each in reports.values()) * expected_runs / len(reports))
        done = min(sum(each.step for each in reports.values()), total)
        if self._drawn is not self._bars.get(progress.unit):
            self.clear()
        if progress.unit not in self._bars:
            self._bars[progress.unit] = self._drawn = self._new_bar(progress.unit, done, total)
        bar = self._bars[progress.unit]
        bar.total = total
        if not bar.update(done - bar.n) and self._drawn is None:
            bar.refresh()
        self._drawn = bar

    @property
    def has_begun(self) -> bool:
        """Is whether there has been anything to draw."""
        return bool(self._bars)

    def clear(self) -> None:
        """Makes way for text. The next report draws the bar again, below that text."""
        if self._drawn is not None:
            self._drawn.clear()
            self._drawn = None

    def close(self) -> None:
        """Leaves each bar as it stands."""
        for bar in self._bars.values():
            bar.close()

    def _new_bar(self, unit: str, done: int, total: int) -> _Bar:
        if unit == "step":
            title = f"Generating from seed {self._seed}"
            return _Bar(desc=title, total=total, unit=unit, miniters=1, position=0)
        # The first report comes after some work, whose time must not be taken to be zero.
        return _Bar(
            desc=_TITLES.get(unit, "Generating"),
            total=total,
            initial=done,
            unit=unit,
            miniters=1,
            position=0,
            bar_format=_AMOUNT_FORMAT if total else None,
        )
