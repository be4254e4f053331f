"""Runs the parts of a lane on its device, within their time, keeping each one's report current.

Time on a device is scarce. So a part runs whatever became of the one before it, and its report is
rewritten as it goes, in case this process is killed.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lanes import Lane, Part
from part_reports import PASSED, PartReport

_POLL_SECONDS = 1.0
_SECONDS_TO_STOP = 10
_LOG_LINES = 2000
_STACK_DUMP_SECONDS = 150  # A test that takes this long has its threads' stacks put in the log.
_RESERVED_SHARE = 0.4  # Of an even share of the whole time, this much is kept for each later part.


def deadline_of(lane: Lane, later_parts: int, lane_started: float, part_started: float) -> float:
    """Returns when a part must stop, so that one that hangs leaves time for those after it."""
    share = 1 - _RESERVED_SHARE * later_parts / len(lane.parts)
    return min(
        part_started + 60 * lane.part_minutes, lane_started + 60 * lane.total_minutes * share
    )


@dataclass(frozen=True, kw_only=True)
class PartRunner:
    """A PartRunner runs parts in one environment, on the devices that the lane has locked."""

    lane: Lane
    python: Sequence[str]
    out: Path
    device_count: int
    workers: int | None = None
    """The value of `--workers`, which beats a part's own."""

    def run(self, parts: Sequence[Part], lane_started: float) -> list[PartReport]:
        """Runs the parts in turn. The first is charged for preparing the environment."""
        for number in (signal.SIGINT, signal.SIGTERM):  # A shell's `&` would have us ignore SIGINT.
            signal.signal(number, signal.default_int_handler)
        reports: list[PartReport] = []
        started = lane_started
        for index, part in enumerate(parts):
            deadline = deadline_of(self.lane, len(parts) - index - 1, lane_started, started)
            with tempfile.TemporaryDirectory() as scratch:
                run = _PartRun(self, part, Path(scratch), started, deadline)
                reports.append(run.run())
            if reports[-1].outcome == "interrupted":
                break
            started = time.monotonic()
        return reports


class _PartRun:
    def __init__(
        self, runner: PartRunner, part: Part, scratch: Path, started: float, deadline: float
    ) -> None:
        self._runner = runner
        self._part = part
        self._scratch = scratch
        self._started = started
        self._deadline = deadline
        self._log = scratch / "log"
        self._journal = scratch / "journal"
        self._shown_bytes = 0
        self._report = PartReport(lane=runner.lane.name, part=part.name, outcome="unfinished")

    def run(self) -> PartReport:
        print(f"== {self._report.lane}: {self._part.name}", flush=True)
        self._log.touch()
        self._journal.touch()
        self._report.outcome = self._run_suites() if self._part.bench else self._run_tests()
        self._save()
        return self._report

    def _run_tests(self) -> str:
        runner, part = self._runner, self._part
        cores = len(os.sched_getaffinity(0))
        workers = runner.workers or max(min(part.workers, cores), runner.device_count)
        command = [*runner.python, "-m", "pytest", "-q", "-rsf", "-p", "lane_plugin"]
        command += [f"--lane-journal={self._journal}", f"--numprocesses={workers}"]
        command += ["--dist=worksteal", "-o", f"faulthandler_timeout={_STACK_DUMP_SECONDS}"]
        command += ["--continue-on-collection-errors", "-m", runner.lane.name]
        command += [*map(str, part.tests), *(f"--ignore={path}" for path in part.without)]
        threads = {"OMP_NUM_THREADS": str(max(cores // workers, 1))}
        return self._run_process(command, self._log, threads)

    def _run_suites(self) -> str:
        worst = PASSED
        for name in self._part.bench:
            suite = self._report.benchmarks[name] = {"outcome": "unfinished"}
            output = self._scratch / f"{name}.json"
            command = [*self._runner.python, "-m", "omni_core", "bench", name, "--json", "--debug"]
            outcome = self._run_process([*command, "--platform", self._report.lane], output, {})
            results = _results_in(output.read_text(errors="replace"))
            if outcome == PASSED and results is None:
                outcome = "failed"
            suite.update(outcome=outcome, results=results)
            if outcome in ("timed out", "interrupted"):
                return outcome
            if outcome != PASSED:
                worst = outcome
        return worst

    def _run_process(self, command: list[str], output: Path, variables: dict[str, str]) -> str:
        """Runs a command until it ends or the part's time does, and returns its outcome."""
        environment = {**variables, **os.environ, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        with output.open("ab") as stdout, self._log.open("ab") as stderr:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                process_group=0,
            )
        try:
            if not _wait(process, self._deadline, self._save):
                return "timed out"
        except KeyboardInterrupt:
            return "interrupted"
        finally:
            _stop(process)
        if process.returncode < 0:
            return "crashed"
        return "failed" if process.returncode else PASSED

    def _save(self) -> None:
        """Shows the new output, and rewrites the report."""
        report = self._report
        output = self._log.read_bytes()
        sys.stdout.write(output[self._shown_bytes :].decode(errors="replace"))
        sys.stdout.flush()
        self._shown_bytes = len(output)
        report.log = output.decode(errors="replace").splitlines()[-_LOG_LINES:]
        report.seconds = round(time.monotonic() - self._started, 1)
        report.tests, report.kernels = {}, []
        for line in self._journal.read_text().split("\n")[:-1]:  # The last is not yet whole.
            event = json.loads(line)
            test = event.pop("test")
            report.kernels += event.pop("kernels", [])
            # A worker that ends itself after a failure is reported too, but that is not the cause.
            if report.tests.get(test, {}).get("outcome") != "failed":
                report.tests[test] = event
        report.write(self._runner.out)


def _results_in(output: str) -> Any:
    """Returns what `omni bench --json` printed, or None. Vendors' libraries print there too."""
    try:
        start = f"\n{output}".index("\n{\n")
        return json.JSONDecoder().raw_decode(output, start)[0]
    except ValueError:
        return None


def _wait(process: subprocess.Popen[bytes], deadline: float, poll: Callable[[], None]) -> bool:
    """Returns whether the process ended before the deadline."""
    while time.monotonic() < deadline:
        poll()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
            return True
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a process and its workers. It first has a moment to print what it has."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):  # A wedged driver can outlast a kill.
            process.wait(_SECONDS_TO_STOP)
