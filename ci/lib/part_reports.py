"""Writes and reads the report of each part of a lane on a device, and records what passed."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lanes import Lane

PASSED = "passed"
_ROW_KEYS = ("kernel", "evidence", "architecture")


@dataclass(kw_only=True)
class PartReport:
    """A PartReport is all that one part found out, however it ended. It is one JSON file."""

    lane: str
    part: str
    outcome: str = "not started"
    """Otherwise "passed", "failed", "crashed", "timed out", "interrupted", or "unfinished" if the
    lane itself was killed."""
    seconds: float = 0
    kernels: list[dict[str, str]] = field(default_factory=list)
    """The kernels that passed their conformance, and on what."""
    tests: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By id, each test that started: its outcome, its time, its figures and any traceback."""
    benchmarks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By name, each suite that started: its outcome, and what `omni bench --json` gave."""
    log: list[str] = field(default_factory=list)
    """The last lines of the output."""

    def write(self, folder: Path) -> None:
        """Replaces the part's file in one step, so that a kill never leaves half of one."""
        draft = folder / ".draft"
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(folder / f"{self.lane}-{self.part}.json")

    def summary(self) -> str:
        """Returns a line on the part, and one for each test or suite that did not pass."""
        lines = [f"{self.part}: {self.outcome}, in {self.seconds:.0f} s"]
        for name, entry in (self.tests | self.benchmarks).items():
            if entry["outcome"] not in (PASSED, "skipped"):
                lines.append(f"  {entry['outcome']}: {name}")
        return "\n".join(lines)


def format_rows(rows: Iterable[dict[str, str]]) -> str:
    """Returns the text of a file in reports/: each kernel's evidence, once, on a line."""
    unique = sorted({tuple(row[key] for key in _ROW_KEYS) for row in rows})
    lines = [json.dumps(dict(zip(_ROW_KEYS, row, strict=True))) for row in unique]
    return "[\n" + ",\n".join(lines) + "\n]\n"


def read_reports(lane: Lane, folders: Sequence[Path]) -> list[PartReport]:
    """Returns each part's newest report in these folders or below them."""
    reports = []
    for part in lane.parts:
        name = f"{lane.name}-{part.name}.json"
        files = [file for folder in folders for file in folder.rglob(name)]
        if files:
            newest = max(files, key=lambda file: file.stat().st_mtime)
            try:
                reports.append(PartReport(**json.loads(newest.read_text())))
            except (ValueError, TypeError) as error:
                sys.exit(f"{newest} is not the report of a part: {error}")
    if not reports:
        sys.exit(f"There is no {lane.name}-PART.json in {', '.join(map(str, folders))}.")
    return reports


def record(lane: Lane, reports: Sequence[PartReport]) -> None:
    """Keeps the kernels of the parts that passed, and the figures of the suites that passed.

    What was recorded on another architecture stays, as do the figures of other suites.
    """
    rows = [row for report in reports if report.outcome == PASSED for row in report.kernels]
    if rows:
        file = lane.reports / f"{lane.name}.json"
        architectures = {row["architecture"] for row in rows}
        kept = [row for row in _read(file, []) if row["architecture"] not in architectures]
        _write(file, format_rows([*kept, *rows]))

    file = lane.reports / "figures" / f"{lane.name}.json"
    figures = _read(file, {})
    for report in reports:
        for name, suite in report.benchmarks.items():
            if suite["outcome"] == PASSED:
                results = suite["results"]
                figures.setdefault(results["architecture"], {})[name] = results
    if figures:
        _write(file, json.dumps(figures, indent=1) + "\n")


def _read(file: Path, default: Any) -> Any:
    return json.loads(file.read_text()) if file.exists() else default


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    print(f"Recorded {file}")
