"""Holds a deployment's placement groups, and finds a group another place when a node is lost."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from omni_core.config.deploy.resolved import StageConfig
from omni_core.plugin import Backend, InputError, OmniError
from omni_core.runtime.executors.cluster.connection import (
    DisconnectedError,
    WhileWaiting,
    call_blocking,
    calling_ray,
    fetch,
)
from omni_core.runtime.executors.cluster.layout import GroupLayout, lay_out
from omni_core.runtime.executors.cluster.nodes import (
    CPU,
    SHOW_DEVICES,
    ClusterNode,
    DriverContext,
    NodeSurvey,
    live_nodes,
    resource_of,
)
from omni_core.runtime.executors.placement import (
    ProcessKey,
    threads_environment,
    visibility_variables,
)

WAIT_SECONDS = 30
_POLL_SECONDS = 1
_MAX_REASONS_SHOWN = 4
_EMPTY_BUNDLE = {"memory": 2.0**20}
"""A bundle must hold something, and a fraction of a core would keep others from the whole one."""


class ActorPlacement(NamedTuple):
    """An ActorPlacement says where one actor goes, and with what environment."""

    node: ClusterNode
    strategy: Any
    driver: DriverContext
    environment: Mapping[str, str]


@dataclass
class _Reservation:
    placement_group: Any
    nodes: list[ClusterNode]
    """The node of each bundle. It is empty while the group waits for room."""
    device_names: dict[int, Any] = field(default_factory=dict)
    """By bundle, a reference to the names that its node has for its devices."""


class Reservations:
    """Reservations hold the devices of one deployment's Ray stages."""

    def __init__(
        self,
        stages: Sequence[StageConfig],
        backends: Mapping[str, Backend],
        environment: Mapping[str, str],
    ) -> None:
        """`backends` are by platform name. Every actor gets `environment`."""
        self._backends = backends
        self._environment = environment
        self._slots = lay_out(stages, self._is_cpu)
        groups = dict.fromkeys(slot.group for slot in self._slots.values())
        # Large groups go first. Ray spreads small ones, which would leave no whole node for them.
        self._groups = sorted(groups, key=lambda group: (-max(group.bundles), -sum(group.bundles)))
        self._driver = DriverContext.here()
        self._survey = NodeSurvey(self._driver)
        self._reserved: dict[GroupLayout, _Reservation] = {}
        self._is_closed = False
        # A group that waits for devices must not hold up the others. Those with none never wait.
        shared_lock = threading.Lock()
        self._locks = {
            group: threading.Lock() if any(group.bundles) else shared_lock for group in groups
        }

    def obstacles(self) -> Iterator[str]:
        """Yields what the live nodes lack, even if nothing else were running on them."""
        nodes = self._survey.nodes()
        for platform in dict.fromkeys(group.platform for group in self._groups):
            groups = [group for group in self._groups if group.platform == platform]
            if shortage := self._shortage(groups, nodes):
                yield shortage

    def idle_platforms(self) -> list[str]:
        """Returns the accelerators that the cluster has, if the deployment uses none."""
        if not all(self._is_cpu(group.platform) for group in self._groups):
            return []
        nodes = self._survey.nodes()
        return sorted({name for node in nodes for name in node.findings.accelerators})

    def reserve(self) -> None:
        """Reserves every group, or raises `OmniError` with what the cluster lacks."""
        obstacle = next(self.obstacles(), None)
        if obstacle is not None:
            raise OmniError(obstacle)
        nodes = self._survey.nodes()
        for group in self._groups:
            self._reserve(group, nodes)

    def place_actor(
        self, key: ProcessKey, stage: StageConfig, while_waiting: WhileWaiting
    ) -> ActorPlacement:
        """Returns where a rank's actor goes. If its group has lost a node, it is reserved anew."""
        group, bundle, positions = self._slots[key]
        resource = self._resource(group.platform)
        size = group.bundles[bundle]
        nodes = self._survey.nodes()
        with self._locks[group]:
            reserved = self._reserved.get(group)
            if reserved is None or any(node.id not in live_nodes() for node in reserved.nodes):
                reserved = self._reserve(group, self._survey.nodes(), while_waiting)
            strategy = PlacementGroupSchedulingStrategy(reserved.placement_group, bundle)
            if resource != CPU and bundle not in reserved.device_names:
                reserved.device_names[bundle] = _ask_for_device_names(strategy, resource, size)
        node = reserved.nodes[bundle]
        environment = threads_environment(self._threads(group, len(positions), node, nodes))
        environment |= {**SHOW_DEVICES, **self._environment, **stage.env}
        if resource != CPU:
            names = fetch(reserved.device_names[bundle], while_waiting)
            if len(names) != size:
                raise OmniError(f"Ray does not say which {resource} devices it has reserved.")
            for variable in visibility_variables(self._backends[group.platform]):
                if variable in stage.env:
                    message = f"Ray chooses a stage's devices. Take {variable} out of `env`."
                    raise InputError(message)
                environment[variable] = ",".join(names[position] for position in positions)
        return ActorPlacement(node, strategy, self._driver, environment)

    def close(self) -> None:
        """Gives every group back to the cluster."""
        self._is_closed = True
        for group, lock in self._locks.items():
            with lock, suppress(DisconnectedError):
                self._release(group)

    def _is_cpu(self, platform: str) -> bool:
        return self._backends[platform].device_type == "cpu"

    def _resource(self, platform: str) -> str:
        return resource_of(self._backends[platform])

    def _reserve(
        self,
        group: GroupLayout,
        nodes: list[ClusterNode],
        while_waiting: WhileWaiting | None = None,
    ) -> _Reservation:
        self._release(group)
        if shortage := self._shortage([group], nodes):
            raise OmniError(shortage)
        usable = self._usable_nodes(group.platform, nodes)
        if not any(group.bundles):
            usable = [self._least_busy(group, usable)]
        usable_by_id = {node.id: node for node in usable}
        resource = self._resource(group.platform)
        bundles = [{resource: float(size)} if size else _EMPTY_BUNDLE for size in group.bundles]
        selectors = [{"ray.io/node-id": f"in({','.join(usable_by_id)})"}] * len(bundles)
        with calling_ray:
            ray_group = placement_group(bundles, "PACK", bundle_label_selector=selectors)
        reserved = self._reserved[group] = _Reservation(ray_group, [])
        try:
            self._wait_for_room(group, ray_group, while_waiting)
            with calling_ray:
                node_id_of = placement_group_table(ray_group)["bundles_to_node_id"]
            node_ids = [node_id_of[bundle] for bundle in sorted(node_id_of)]
            if len(node_ids) != len(bundles) or not usable_by_id.keys() >= set(node_ids):
                raise OmniError(f"{group.title} lost a node while it was being placed.")
            reserved.nodes = [usable_by_id[node_id] for node_id in node_ids]
        except BaseException:
            self._release(group)
            raise
        return reserved

    def _wait_for_room(
        self, group: GroupLayout, ray_group: Any, while_waiting: WhileWaiting | None
    ) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._is_closed:
            if call_blocking(ray_group.wait, _POLL_SECONDS):
                return
            if while_waiting is not None:
                while_waiting()
            if time.monotonic() > deadline:
                raise OmniError(
                    f"{group.title} waited {WAIT_SECONDS} s for {self._needs(group)}, and Ray has "
                    "no such room free. Stop other jobs, add a node, or use fewer devices."
                )
        raise OmniError("It has been closed.")

    def _release(self, group: GroupLayout) -> None:
        if reserved := self._reserved.pop(group, None):
            with calling_ray:
                remove_placement_group(reserved.placement_group)

    def _usable_nodes(self, platform: str, nodes: list[ClusterNode]) -> list[ClusterNode]:
        resource = self._resource(platform)
        return [
            node for node in nodes if not node.problem(platform) and node.resources.get(resource)
        ]

    def _shortage(self, groups: list[GroupLayout], nodes: list[ClusterNode]) -> str | None:
        """Returns why these groups of one platform, largest first, cannot all fit on the nodes."""
        largest = groups[0]
        platform = largest.platform
        resource = self._resource(platform)
        node_sizes = [int(node.resources[resource]) for node in self._usable_nodes(platform, nodes)]
        if not node_sizes:
            reasons = {
                f"{node.address}: {node.problem(platform) or f'Ray counts no {resource} there'}"
                for node in nodes
            }
            shown = "; ".join(sorted(reasons)[:_MAX_REASONS_SHOWN])
            return (
                f"{largest.title} needs a Ray node that runs {platform!r}, and none does "
                f"({shown}). Add one, or change the stage's `platform`."
            )
        remedy = "Add nodes, or lower `num_replicas`, `devices` or the parallel degrees."
        if max(largest.bundles) > max(node_sizes):
            return (
                f"{largest.title} needs {max(largest.bundles)} {resource} for {platform!r} on "
                f"one node, and the largest has {max(node_sizes)}. {remedy}"
            )
        bundle_sizes = [size for group in groups for size in group.bundles if size]
        for width in sorted(set(bundle_sizes)):
            needed = sum(size // width for size in bundle_sizes)
            available = sum(size // width for size in node_sizes)
            if needed > available:
                unit = resource if width == 1 else f"sets of {width} {resource} on one node"
                return (
                    f"The stages on {platform!r} need {needed} {unit}, and the Ray cluster has "
                    f"{available}. {remedy}"
                )
        return None

    def _needs(self, group: GroupLayout) -> str:
        if not any(group.bundles):
            return "a node"
        sizes = " + ".join(map(str, group.bundles))
        return f"{sizes} {self._resource(group.platform)} for {group.platform!r}"

    def _least_busy(self, group: GroupLayout, nodes: list[ClusterNode]) -> ClusterNode:
        """Chooses the node for a group that reserves no core. Ray would pack them all on one."""
        load = Counter[str]()
        same_stage = Counter[str]()
        for other, reserved in self._reserved.copy().items():
            for node, size in zip(reserved.nodes, other.bundles, strict=False):
                load[node.id] += size or 1
                if other.stages == group.stages:
                    same_stage[node.id] += 1

        def busyness(node: ClusterNode) -> tuple[float, int]:
            return (load[node.id] + 1) / node.resources[CPU], same_stage[node.id]

        return min(nodes, key=busyness)

    def _threads(
        self, group: GroupLayout, devices: int, node: ClusterNode, nodes: list[ClusterNode]
    ) -> int:
        """Returns how many threads a process with this many devices gets on its node."""
        node_cores = node.resources.get(CPU, 1)
        if devices:  # It gets the same part of the node's cores as of its devices.
            return max(
                int(node_cores * devices / node.resources[self._resource(group.platform)]), 1
            )
        # The processes that claim no cores share what the others leave, in proportion to the nodes.
        cpu_groups = [other for other in self._groups if self._is_cpu(other.platform)]
        claimed_cores = sum(sum(other.bundles) for other in cpu_groups)
        unconfined = sum(other.bundles.count(0) for other in cpu_groups)
        usable = self._usable_nodes(group.platform, nodes)
        cluster_cores = max(sum(other.resources[CPU] for other in usable), node_cores)
        on_this_node = max(math.ceil(unconfined * node_cores / cluster_cores), len(group.bundles))
        return max(int(node_cores * (1 - claimed_cores / cluster_cores) / on_this_node), 1)


def _ask_for_device_names(strategy: Any, resource: str, size: int) -> Any:
    """Runs a task that takes a bundle's devices. Actors take none, since several may share one."""
    devices: Any = {"num_gpus": size} if resource == "GPU" else {"resources": {resource: size}}
    with calling_ray:
        task = ray.remote(max_calls=1)(_device_names)
        return task.options(num_cpus=0, scheduling_strategy=strategy, **devices).remote(resource)


def _device_names(resource: str) -> list[str]:
    """Returns them in ascending order. Ray lists a set, whose order differs between processes."""
    names = map(str, ray.get_runtime_context().get_accelerator_ids().get(resource, ()))
    return sorted(names, key=lambda name: (len(name), name))
