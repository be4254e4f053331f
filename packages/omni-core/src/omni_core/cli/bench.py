"""`omni bench`."""

import json
import os
import platform
import sys
from argparse import Namespace
from typing import Any

from omni_core.bench.contenders import PEERS
from omni_core.cli.generate import quiet_libraries
from omni_core.config.settings import requested_platform
from omni_core.options.checks import whole_number
from omni_core.plugin import Host, InputError, OmniError
from omni_core.plugin.errors import unknown


def run(arguments: Namespace) -> int:
    named = arguments.peers
    peers = list(PEERS) if named is None else [] if named == "none" else named.split(",")
    for peer in set(peers) - PEERS.keys():
        raise unknown("peer", peer, [*PEERS, "none"])
    if arguments.rounds is not None:
        whole_number("rounds", arguments.rounds, 1, 1000)
    if not arguments.debug:
        quiet_libraries()
        os.environ.setdefault("PYTHONWARNINGS", "ignore")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

    import torch

    from omni_core.bench import (
        device,
        device_cases,
        families,
        load,
        memory,
        pipelines,
        scaling,
        serving,
    )
    from omni_core.bench.cases import CASES
    from omni_core.bench.run import MAX_ERROR, run_case
    from omni_core.kernels.platforms import open_platform

    suites = {name: ("all", name, name.partition("-")[0]) for name in CASES}
    names = [name for name in CASES if arguments.suite in suites[name]]
    on_device = [name for name in device_cases.SUITES if arguments.suite in ("device", name)]
    groups: dict[str, Any] = {"memory": memory, "pipelines": pipelines}
    groups |= {"serving": serving, "families": families, "scaling": scaling}
    others = {n: own for g, own in groups.items() for n in own.SUITES if arguments.suite in (g, n)}
    if not names and not on_device and not others:
        known = {"device", *device_cases.SUITES, *(s for own in suites.values() for s in own)}
        known |= {*groups, *(suite for group in groups.values() for suite in group.SUITES)}
        raise unknown("suite", arguments.suite, known)
    selector = open_platform(requested_platform(arguments.platform))
    if (names or others) and selector.backend.device_type != "cpu":
        if arguments.suite != "all":
            raise InputError("This suite measures CPU backends. Pass --platform cpu.")
        names, on_device = [], list(device_cases.SUITES)
    if not names and named is not None:
        raise InputError("This suite has fixed peers. Leave --peers out.")
    threads, host = torch.get_num_threads(), Host()
    libraries = ("omni-core", "diffusers", "transformers", "llama-cpp-python", *PEERS.values())
    report: dict[str, Any] = {
        "platform": selector.backend.name,
        "architecture": selector.architecture,
        "processor": _processor(host),
        "threads": threads,
        "versions": {library: host.version(library) for library in libraries},
        "cases": {},
    }
    table = sys.stderr if arguments.json else sys.stdout
    print(
        "{processor}, {threads} threads, {platform} ({architecture})".format(**report), file=table
    )
    for name in names:

        def say(message: str, name: str = name) -> None:
            print(f"[{name}] {message}", file=sys.stderr)

        rounds = arguments.rounds or CASES[name].rounds
        result = run_case(name, peers, rounds, selector.backend.name, threads, say)
        report["cases"][name] = {"title": CASES[name].title, "rounds": rounds, **result}
        print(_table(report["cases"][name]), file=table, flush=True)
    for suite, group in others.items():
        print(f"[{suite}] running", file=sys.stderr)
        for result in group.run_suite(suite, selector.backend.name, threads, arguments.rounds):
            report["cases"][f"{suite}: {result['title']}"] = result
            print(group.table(result), file=table, flush=True)
    for suite in on_device:
        for comparison in device_cases.SUITES[suite](selector):
            result = device.compare(comparison, selector.platform, arguments.rounds or 11)
            report["cases"][f"{suite}: {comparison.title}"] = result
            print(device.table(result), file=table, flush=True)
    if arguments.json:
        print(json.dumps(report, indent=2))
    for name, case in report["cases"].items():
        limit = case.get("max_error", MAX_ERROR)
        if "contenders" in case and not case["contenders"]["omni"]["error"] < limit:
            raise OmniError(f"omni's error on {name} is over {limit}, so its time is void.")
        if "measurements" in case and scaling.is_void(case):
            raise OmniError(f"The error on {name} is over {limit}, so its figures are void.")
        if faults := case.get("outcomes", {}).keys() & load.FAULTS:
            raise OmniError(f"In {name}, some requests were: {', '.join(sorted(faults))}.")
    return 0


def _processor(host: Host) -> str:
    model = host.read("/proc/cpuinfo").partition("model name")[2].partition("\n")[0]
    return model.strip("\t :") or platform.machine()


def _table(case: dict[str, Any]) -> str:
    ours = case["contenders"]["omni"]
    lines = [
        f"\n{case['title']}",
        f"  {'':12}{'median':>11}{'spread':>8}{'omni is':>9}{'peak':>10}{'error':>9}"
        f"{'set-up':>9}{'1st call':>10}",
    ]
    for name, row in case["contenders"].items():
        if "skipped" in row:
            lines.append(f"  {name:12} skipped: {row['skipped']}")
            continue
        lines.append(
            f"  {name:12}{row['median_s'] * 1e3:8.1f} ms{row['spread']:8.0%}"
            f"{row['median_s'] / ours['median_s']:8.2f}x{row['peak_memory_bytes'] / 2**20:6.0f} MiB"
            f"{row['error']:9.1e}{row['setup_s']:7.2f} s{row['first_call_s']:8.2f} s"
        )
    lines.append(
        f"  omni ran {', '.join(ours['kernels'])}; packed weights and scratch take "
        f"{ours['kernel_memory_bytes'] / 2**20:.0f} MiB"
    )
    return "\n".join(lines)
