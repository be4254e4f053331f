"""The cluster's nodes, and which platforms each can run. Ray calls several vendors' devices "GPU",
so the backends' own probes are asked."""

import os
import sys
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from omni_core.config import private_log
from omni_core.plugin import Backend, Host
from omni_core.plugin.discovery import discover, known_backends
from omni_core.plugin.errors import summarize
from omni_core.runtime.executors.cluster.connection import calling, fetch

CPU = "CPU"
SHOW_DEVICES = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
"""Or Ray may hide every device from a process that asked it for none."""

_PROBE_SECONDS = 90
Probed = tuple[dict[str, str], list[str]]


class Origin(NamedTuple):
    """Where the driver finds its code and its relative paths."""

    prefix: str
    path: tuple[str, ...]
    folder: str
    has_private_log: bool = False

    @classmethod
    def here(cls) -> "Origin":
        path, folder = tuple(filter(None, sys.path)), os.getcwd()  # noqa: PTH109
        return cls(sys.prefix, path, folder, private_log.is_requested())

    def adopt(self) -> None:
        if sys.prefix == self.prefix:  # Another installation's packages must not mix with these.
            sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        with suppress(OSError):
            os.chdir(self.folder)
        if self.has_private_log:
            private_log.request()


class Node(NamedTuple):
    id: str
    address: str
    resources: Mapping[str, float]
    problems: Mapping[str, str]
    """By platform, and empty if it can run. Under "", why nothing can."""
    accelerators: Collection[str]
    """Those that can run, and are no CPU."""

    def problem(self, platform: str) -> str:
        return self.problems.get(platform, self.problems.get("", f"{platform!r} is not installed"))


def resource_of(backend: Backend) -> str:
    """Ray's name for its devices."""
    known = known_backends().get(backend.name, {})
    return str(known.get("ray_resource", backend.device_type.upper()))


def live_nodes() -> dict[str, Any]:
    with calling:
        return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


class Survey:
    """Probes each node once."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._lock = origin, threading.Lock()
        self._found: dict[str, Probed] = {}

    def nodes(self) -> list[Node]:
        with self._lock:
            live = live_nodes()
            asked = {own: self._ask(own) for own in live.keys() - self._found.keys()}
            deadline, failed = time.monotonic() + _PROBE_SECONDS, dict[str, Probed]()

            def in_time() -> None:
                if time.monotonic() > deadline:
                    raise TimeoutError

            for own, answer in asked.items():
                try:
                    self._found[own] = fetch(answer, in_time)
                except (ray.exceptions.RayError, TimeoutError) as error:
                    cause = str(error).strip().rpartition("\n")[2] or summarize(error)
                    failed[own] = {"": f"omni-core does not run there ({cause})"}, []
            found = self._found | failed
        return [
            Node(i, n["NodeManagerAddress"], n["Resources"], *found[i]) for i, n in live.items()
        ]

    def _ask(self, node: str) -> Any:
        with calling:
            probe = ray.remote(max_calls=1)(_probe).options(
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env={"env_vars": SHOW_DEVICES},
            )
            return probe.remote(self._origin, Host().version("omni-core"))


def _probe(origin: Origin, version: str | None) -> Probed:
    origin.adopt()
    if (own := Host().version("omni-core")) != version:
        return {"": f"it has omni-core {own}, and the driver {version}"}, []
    found = discover(Host())
    fast = [c.name for c in found if c.available and c.record and c.record.device_type != "cpu"]
    return {c.name: "" if c.available else c.finding.reason for c in found}, fast
