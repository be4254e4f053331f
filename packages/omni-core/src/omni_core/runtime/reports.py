"""Describes running stages, for `Omni.status` and for `explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from omni_core.integrations.explain import KernelReport
from omni_core.runtime.executors.base import Executor, StageError
from omni_core.runtime.executors.ranks import RanksExecutor
from omni_core.runtime.pool import Pool
from omni_core.runtime.sleep_gate import SleepState
from omni_core.runtime.supervisor import Supervisor


def stage_status(pool: Pool, supervisors: Sequence[Supervisor], is_closed: bool) -> dict[str, Any]:
    """Returns one stage's entry in `Omni.status`. It waits for no other process."""
    retired_kernels: dict[str, str] = {}
    for replica in pool.live:
        retired_kernels |= replica.retired_kernels()
    is_resting = pool.gate.state not in (SleepState.AWAKE, SleepState.DRAINING)
    return {
        "stage_id": pool.config.stage_id,
        "kind": pool.config.kind,
        "model": pool.config.model,
        "platform": pool.config.platform,
        "healthy": not is_closed and (is_resting or (bool(pool.live) and not pool.refusal())),
        "state": pool.gate.state.value,
        "sleep_level": max(each.sleep_level or 0 for each in supervisors) or None,
        "requests": pool.admitted,
        "replicas": [_replica_status(supervisor, is_closed) for supervisor in supervisors],
        "effective": dict(pool.info.effective),
        "retired_kernels": retired_kernels,
    }


def stage_reports(supervisors: Sequence[Supervisor]) -> Iterator[KernelReport]:
    """Yields a report for each rank of each replica, under a heading that says which it is."""
    platforms_reported_here: set[str] = set()
    shown_defaults: set[tuple[int, str]] = set()
    for supervisor in supervisors:
        config = supervisor.pool.config
        title = supervisor.pool.title
        if len(config.replicas) > 1:
            title += f", replica {supervisor.index}"
        try:
            reports = _ask_for_reports(supervisor)
        except StageError as error:
            yield KernelReport(lines=[f"{title} cannot report: {error}"])
            continue
        for rank, report in enumerate(reports):
            heading = f"{title}, rank {rank}" if len(reports) > 1 else title
            lines = [f"{heading}: {report.provider}", *report.lines]
            for default in report.defaults:  # Replicas differ only if their devices do.
                if (config.stage_id, default) not in shown_defaults:
                    shown_defaults.add((config.stage_id, default))
                    lines.append(default)
            if config.in_process and config.platform in platforms_reported_here:
                yield KernelReport(lines=lines, routes=report.routes)
            else:
                yield replace(report, lines=lines)
        if config.in_process:
            platforms_reported_here.add(config.platform)


def _ask_for_reports(supervisor: Supervisor) -> Sequence[KernelReport]:
    replica = supervisor.live_replica
    if replica is None:
        raise StageError("it is asleep" if supervisor.sleep_level else "it is not running")
    return replica.executor.kernel_reports()


def _replica_status(supervisor: Supervisor, is_closed: bool) -> dict[str, Any]:
    pool = supervisor.pool
    replica = supervisor.live_replica
    sleep_level = supervisor.sleep_level
    executor = replica.executor if replica else None
    if sleep_level == 1:
        executor = supervisor.executor
    if is_closed or supervisor.index in pool.given_up:
        state = "down"
    elif sleep_level:
        state = "asleep"
    else:
        state = "ready" if replica else "starting"
    status = {
        "state": state,
        "pid": executor.pid if executor else None,
        "devices": list(pool.config.replicas[supervisor.index]),
        "load": replica.load if replica else 0,
        "restarts": supervisor.restarts,
    }
    if pool.config.on_ray:
        status["node"] = _node_of(executor) if executor else None
    return status


def _node_of(executor: Executor) -> Any:
    """Returns the Ray node of a replica's first rank."""
    first_rank: Any = executor.ranks[0] if isinstance(executor, RanksExecutor) else executor
    return first_rank.node
