"""This pytest plugin gives each worker a device, and reports the tests and kernels that passed."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import devices
from part_reports import format_rows

devices.narrow_to_worker()

_MAX_WORKER_RESTARTS = 16
_MAX_TRACEBACK = 8000


def pytest_addoption(parser: Any) -> None:
    """Adds the flags that say where the results go."""
    parser.addoption("--lane-report", type=Path, help="the kernels that passed, at the end")
    parser.addoption("--lane-journal", type=Path, help="a line for each event, as it happens")


def pytest_configure(config: Any) -> None:
    """Has each worker watch its device, and the process that hears from them keep the record."""
    config.option.maxworkerrestart = str(_MAX_WORKER_RESTARTS)
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(_DeviceWatch())
    else:
        config.pluginmanager.register(_Recorder(config.option))


class _Recorder:
    def __init__(self, options: Any) -> None:
        self._report: Path | None = options.lane_report
        self._journal: Path | None = options.lane_journal
        self._rows: list[dict[str, str]] = []

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note(test=nodeid, outcome="unfinished")

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Notes a test's outcome. A skipped or "not exercised" check is no evidence."""
        if report.passed and report.when != "call":
            return
        facts = dict(report.user_properties)
        kernels = [value for name, value in report.user_properties if name == "kernel" and value]
        rows = [
            {"kernel": name, "evidence": facts["evidence"], "architecture": facts["architecture"]}
            for name in (kernels if report.passed else ())
        ]
        self._rows += rows
        self._note(
            test=report.nodeid,
            outcome=report.outcome,
            seconds=round(report.duration, 1),
            facts=facts,
            traceback=report.longreprtext[-_MAX_TRACEBACK:],
            kernels=rows,
        )

    def pytest_sessionfinish(self) -> None:
        if self._report is not None:
            self._report.write_text(format_rows(self._rows))

    def _note(self, **event: object) -> None:
        if self._journal is not None:
            with self._journal.open("a") as journal:
                print(json.dumps(event, default=str), file=journal)


class _DeviceWatch:
    """Ends a worker whose device a test has spoiled, so that a new worker takes its place.

    After an illegal access, say, every later call in that process fails. The worker would then
    fail its way through the other tests faster than healthy workers could take them.
    """

    def __init__(self) -> None:
        self._has_failed = False

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._has_failed |= report.failed

    def pytest_runtest_logfinish(self) -> None:
        torch = sys.modules.get("torch")
        if self._has_failed and torch is not None and torch.accelerator.is_available():
            try:
                torch.accelerator.synchronize()
            except RuntimeError:
                os._exit(1)
        self._has_failed = False
