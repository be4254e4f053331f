"""Finds the cluster's nodes, and which platforms each can run.

Ray calls several vendors' devices "GPU", so the backends' own probes are run on each node.
"""

import os
import sys
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from omni_core.config import private_log
from omni_core.plugin import Backend, Host
from omni_core.plugin.discovery import discover, known_backends
from omni_core.plugin.errors import summarize
from omni_core.runtime.executors.cluster.connection import calling_ray, fetch

CPU = "CPU"
SHOW_DEVICES = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
"""Without this, Ray may hide every device from a process that asked it for none."""

_PROBE_SECONDS = 90


class DriverContext(NamedTuple):
    """A DriverContext says where the driver finds its code and its relative paths."""

    prefix: str
    import_path: tuple[str, ...]
    folder: str
    has_private_log: bool = False

    @classmethod
    def here(cls) -> Self:
        """Returns this process's."""
        import_path = tuple(filter(None, sys.path))
        folder = os.getcwd()  # noqa: PTH109
        return cls(sys.prefix, import_path, folder, private_log.is_requested())

    def adopt(self) -> None:
        """Makes this process, on any node, as much like the driver as it can be."""
        if sys.prefix == self.prefix:  # Another installation's packages must not mix with these.
            sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        with suppress(OSError):
            os.chdir(self.folder)
        if self.has_private_log:
            private_log.request()


class NodeFindings(NamedTuple):
    """NodeFindings are what the backends' probes found on one node."""

    problems: Mapping[str, str] = {}
    """By installed platform, why it cannot run there, or "" if it can."""
    accelerators: Collection[str] = ()
    """The platforms that can run there, and are no CPU."""
    general_problem: str = ""
    """Why nothing can run there."""


class ClusterNode(NamedTuple):
    """A ClusterNode is one live node, with its resources as Ray counts them."""

    id: str
    address: str
    resources: Mapping[str, float]
    findings: NodeFindings

    def problem(self, platform: str) -> str:
        """Returns why the platform cannot run there, or "" if it can."""
        if self.findings.general_problem:
            return self.findings.general_problem
        return self.findings.problems.get(platform, f"{platform!r} is not installed")


def resource_of(backend: Backend) -> str:
    """Returns Ray's name for a backend's devices."""
    known = known_backends().get(backend.name, {})
    return str(known.get("ray_resource", backend.device_type.upper()))


def live_nodes() -> dict[str, Any]:
    """Returns Ray's own records of the live nodes, by id."""
    with calling_ray:
        return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


class NodeSurvey:
    """A NodeSurvey probes each node once, and again only if the probe failed."""

    def __init__(self, driver: DriverContext) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._findings: dict[str, NodeFindings] = {}

    def nodes(self) -> list[ClusterNode]:
        """Returns the live nodes, after probing any that are new."""
        with self._lock:
            records = live_nodes()
            failures = self._probe_all(records.keys() - self._findings.keys())
            findings = self._findings | failures
        return [
            ClusterNode(node_id, node["NodeManagerAddress"], node["Resources"], findings[node_id])
            for node_id, node in records.items()
        ]

    def _probe_all(self, node_ids: Collection[str]) -> dict[str, NodeFindings]:
        """Keeps the findings of the nodes that answer, and returns why the others did not."""
        probes = {node_id: self._start_probe(node_id) for node_id in node_ids}
        deadline = time.monotonic() + _PROBE_SECONDS

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        failures = {}
        for node_id, probe in probes.items():
            try:
                self._findings[node_id] = fetch(probe, check_deadline)
            except (ray.exceptions.RayError, TimeoutError) as error:
                cause = str(error).strip().rpartition("\n")[2] or summarize(error)
                problem = f"omni-core does not run there ({cause})"
                failures[node_id] = NodeFindings(general_problem=problem)
        return failures

    def _start_probe(self, node_id: str) -> Any:
        with calling_ray:
            probe = ray.remote(max_calls=1)(_probe).options(
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
                runtime_env={"env_vars": SHOW_DEVICES},
            )
            return probe.remote(self._driver, Host().version("omni-core"))


def _probe(driver: DriverContext, driver_version: str | None) -> NodeFindings:
    driver.adopt()
    version = Host().version("omni-core")
    if version != driver_version:
        problem = f"it has omni-core {version}, and the driver {driver_version}"
        return NodeFindings(general_problem=problem)
    problems = {}
    accelerators = []
    for backend in discover(Host()):
        problems[backend.name] = "" if backend.available else backend.finding.reason
        if backend.available and backend.record and backend.record.device_type != "cpu":
            accelerators.append(backend.name)
    return NodeFindings(problems, accelerators)
