"""Implements `omni bench`, which runs benchmark suites and reports their results."""

import json
import os
import platform
import sys
from argparse import Namespace
from typing import Any, TextIO

from omni_core.bench.model_session import PEERS
from omni_core.bench.registry import DEFAULT_GROUP, DEVICE_GROUP, select_suites
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.cli.generate import quiet_libraries
from omni_core.config.settings import requested_platform
from omni_core.options.checks import whole_number
from omni_core.plugin import Host, InputError, OmniError
from omni_core.plugin.errors import unknown

_MAX_ROUNDS = 1000
_LIBRARIES = ("omni-core", "diffusers", "transformers", *PEERS.values())


def run(arguments: Namespace) -> int:
    """Runs the chosen suites. If any result is void, it fails after reporting them all."""
    peers = _parse_peers(arguments.peers)
    if arguments.rounds is not None:
        whole_number("rounds", arguments.rounds, 1, _MAX_ROUNDS)
    entries = select_suites(arguments.suite)
    if not arguments.debug:
        quiet_libraries()
        os.environ.setdefault("PYTHONWARNINGS", "ignore")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

    from omni_core.kernels.platforms import open_platform

    selector = open_platform(requested_platform(arguments.platform))
    is_cpu = selector.backend.device_type == "cpu"
    if not is_cpu and arguments.suite == DEFAULT_GROUP:  # That group's suites are for CPUs.
        entries = select_suites(DEVICE_GROUP)
    suites = [(entry.name, *entry.load()) for entry in entries]
    if not is_cpu and any(suite.cpu_only for _, suite, _ in suites):
        raise InputError("This suite measures CPU backends. Pass --platform cpu.")
    if arguments.peers is not None and not any(suite.takes_peers for _, suite, _ in suites):
        raise InputError("This suite has fixed peers. Leave --peers out.")

    report = _empty_report(selector.backend.name, selector.architecture)
    table_stream = sys.stderr if arguments.json else sys.stdout
    heading = "{processor}, {threads} threads, {platform} ({architecture})"
    print(heading.format_map(report), file=table_stream)
    faults = []
    try:
        for name, suite, workloads in suites:
            print(f"[{name}] running", file=sys.stderr)
            suite_run = SuiteRun(
                name=name,
                platform=report["platform"],
                threads=report["threads"],
                rounds=arguments.rounds,
                peers=peers,
                workloads=workloads,
            )
            faults += _run_suite(suite, suite_run, report["cases"], table_stream)
    finally:  # An error or an interruption loses none of the results before it.
        if arguments.json:
            print(json.dumps(report, indent=2))
    if faults:
        raise OmniError(" ".join(faults))
    return 0


def _run_suite(
    suite: Suite, run: SuiteRun, cases: dict[str, Result], table_stream: TextIO
) -> list[str]:
    """Adds each result to `cases` and prints it. Returns why any of them is void."""
    faults = []
    for result in suite.run(run):
        key = run.name if suite.has_one_result else f"{run.name}: {result['title']}"
        while key in cases:  # Two families' workloads may have the same title.
            key += " (again)"
        cases[key] = result
        print(suite.table(result), file=table_stream, flush=True)
        fault = suite.fault(key, result)
        if fault:
            faults.append(fault)
    return faults


def _parse_peers(text: str | None) -> list[str]:
    if text is None:
        return list(PEERS)
    if text == "none":
        return []
    peers = text.split(",")
    for peer in peers:
        if peer not in PEERS:
            raise unknown("peer", peer, [*PEERS, "none"])
    return peers


def _empty_report(platform_name: str, architecture: object) -> dict[str, Any]:
    import torch

    host = Host()
    processor = host.read("/proc/cpuinfo").partition("model name")[2].partition("\n")[0]
    return {
        "platform": platform_name,
        "architecture": architecture,
        "processor": processor.strip("\t :") or platform.machine(),
        "threads": torch.get_num_threads(),
        "versions": {library: host.version(library) for library in _LIBRARIES},
        "cases": {},
    }
