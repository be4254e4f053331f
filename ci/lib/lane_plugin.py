"""This pytest plugin gives each worker a device, and reports the kernels that passed."""

import json
from pathlib import Path
from typing import Any

import devices

devices.narrow_to_worker()

_rows: set[tuple[str, str, str]] = set()


def pytest_addoption(parser: Any) -> None:
    """Adds the flag that says where the report goes."""
    parser.addoption("--lane-report", type=Path)


def pytest_configure(config: Any) -> None:
    """Keeps a crashed worker from being replaced, since its device may be unusable."""
    config.option.maxworkerrestart = "0"


def pytest_runtest_logreport(report: Any) -> None:
    """Notes the kernels that a test ran. A skipped or "not exercised" check is no evidence."""
    if report.when == "call" and report.passed:
        facts = dict(report.user_properties)
        kernels = [value for name, value in report.user_properties if name == "kernel" and value]
        _rows.update((kernel, facts["evidence"], facts["architecture"]) for kernel in kernels)


def pytest_sessionfinish(session: Any) -> None:
    """Writes the report, from the process that has heard from every worker."""
    path = session.config.option.lane_report
    if path and not hasattr(session.config, "workerinput"):
        names = ("kernel", "evidence", "architecture")
        lines = [json.dumps(dict(zip(names, row, strict=True))) for row in sorted(_rows)]
        path.write_text("[\n" + ",\n".join(lines) + "\n]\n")
