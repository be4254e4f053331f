"""Holds a deployment's placement groups, and finds a group another place when a node is lost."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    calling,
    fetch,
    waiting,
)
from omni_core.runtime.executors.cluster.layout import Group, Key, lay_out
from omni_core.runtime.executors.cluster.nodes import (
    CPU,
    SHOW_DEVICES,
    Node,
    Origin,
    Survey,
    live_nodes,
    resource_of,
)
from omni_core.runtime.executors.placement import threads_environment, visibility_variables

WAIT_SECONDS = 30
_TOKEN = {"memory": 2.0**20}
"""A bundle must hold something, and a fraction of a core would keep others from the whole one."""


class ActorPlacement(NamedTuple):
    """Where one actor goes."""

    node: Node
    strategy: Any
    origin: Origin
    environment: Mapping[str, str]


@dataclass
class _Held:
    group: Any
    nodes: list[Node]
    """By bundle."""
    names: dict[int, Any] = field(default_factory=dict)
    """By bundle, the answer to what its node calls its devices."""


class Reservations:
    def __init__(
        self,
        stages: Sequence[StageConfig],
        backends: Mapping[str, Backend],
        environment: Mapping[str, str],
    ) -> None:
        self._backends, self._environment = backends, environment
        self._spots = lay_out(stages, lambda platform: backends[platform].device_type == "cpu")
        groups = dict.fromkeys(spot.group for spot in self._spots.values())
        # Small ones fill gaps. Ray spreads them, so they would leave no whole node for many ranks.
        self._groups = sorted(groups, key=lambda own: (-max(own.bundles), -sum(own.bundles)))
        self._origin = Origin.here()
        self._survey = Survey(self._origin)
        self._held: dict[Group, _Held] = {}
        # A group that waits for devices must not hold up the others. Those with none never wait.
        shared, self._closed = threading.Lock(), False
        self._locks = {own: threading.Lock() if any(own.bundles) else shared for own in groups}

    def obstacles(self) -> Iterator[str]:
        """What the live nodes lack, even if nothing else were running on them."""
        nodes = self._survey.nodes()
        for platform in dict.fromkeys(group.platform for group in self._groups):
            if obstacle := self._lack([g for g in self._groups if g.platform == platform], nodes):
                yield obstacle

    def idle_platforms(self) -> list[str]:
        """Accelerators that the cluster has, if the deployment uses none."""
        if any(self._backends[group.platform].device_type != "cpu" for group in self._groups):
            return []
        return sorted({name for node in self._survey.nodes() for name in node.accelerators})

    def reserve(self) -> None:
        for obstacle in self.obstacles():
            raise OmniError(obstacle)
        nodes = self._survey.nodes()
        for group in self._groups:
            self._reserve(group, nodes, bool)

    def berth(
        self, key: Key, stage: StageConfig, meanwhile: Callable[[], object]
    ) -> ActorPlacement:
        group, bundle, positions = self._spots[key]
        backend, size = self._backends[group.platform], group.bundles[bundle]
        resource, nodes = resource_of(backend), self._survey.nodes()
        with self._locks[group]:
            held = self._held.get(group)
            if held is None or any(node.id not in live_nodes() for node in held.nodes):
                held = self._reserve(group, self._survey.nodes(), meanwhile)
            strategy = PlacementGroupSchedulingStrategy(held.group, bundle)
            if resource != CPU and bundle not in held.names:
                held.names[bundle] = self._ask_names(strategy, resource, size)
        node = held.nodes[bundle]
        environment = threads_environment(self._threads(group, len(positions), node, nodes))
        environment |= {**SHOW_DEVICES, **self._environment, **stage.env}
        if resource != CPU:
            if len(names := fetch(held.names[bundle], meanwhile)) != size:
                raise OmniError(f"Ray does not say which {resource} devices it has reserved.")
            for variable in visibility_variables(backend):
                if variable in stage.env:
                    message = f"Ray chooses a stage's devices. Take {variable} out of `env`."
                    raise InputError(message)
                environment[variable] = ",".join(names[at] for at in positions)
        return ActorPlacement(node, strategy, self._origin, environment)

    def close(self) -> None:
        self._closed = True
        for group, lock in self._locks.items():
            with lock, suppress(DisconnectedError):
                self._release(group)

    def _reserve(self, group: Group, nodes: list[Node], meanwhile: Callable[[], object]) -> _Held:
        self._release(group)
        if obstacle := self._lack([group], nodes):
            raise OmniError(obstacle)
        resource = resource_of(self._backends[group.platform])
        usable = self._usable(group.platform, nodes)
        if not any(group.bundles):
            usable = [self._quietest(group, usable)]
        among = {"ray.io/node-id": f"in({','.join(node.id for node in usable)})"}
        bundles = [{resource: float(size)} if size else _TOKEN for size in group.bundles]
        with calling:
            made = placement_group(bundles, "PACK", bundle_label_selector=[among] * len(bundles))
        held = self._held[group] = _Held(made, [])
        try:
            self._wait(group, made, meanwhile)
            with calling:
                places = placement_group_table(made)["bundles_to_node_id"]
            held.nodes = [node for at in sorted(places) for node in usable if node.id == places[at]]
            if len(held.nodes) != len(bundles):
                raise OmniError(f"{group.title} lost a node while it was being placed.")
        except BaseException:
            self._release(group)
            raise
        return held

    def _wait(self, group: Group, made: Any, meanwhile: Callable[[], object]) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._closed:
            if waiting(made.wait, 1):
                return
            meanwhile()
            if time.monotonic() > deadline:
                raise OmniError(
                    f"{group.title} waited {WAIT_SECONDS} s for {self._wants(group)}, and Ray has "
                    "no such room free. Stop other jobs, add a node, or use fewer devices."
                )
        raise OmniError("It has been closed.")

    def _release(self, group: Group) -> None:
        if held := self._held.pop(group, None):
            with calling:
                remove_placement_group(held.group)

    def _ask_names(self, strategy: Any, resource: str, size: int) -> Any:
        """Actors reserve no device themselves, since several may share one."""
        wanted: Any = {"num_gpus": size} if resource == "GPU" else {"resources": {resource: size}}
        with calling:
            ask = ray.remote(max_calls=1)(_names)
            return ask.options(num_cpus=0, scheduling_strategy=strategy, **wanted).remote(resource)

    def _usable(self, platform: str, nodes: list[Node]) -> list[Node]:
        resource = resource_of(self._backends[platform])
        return [n for n in nodes if not n.problem(platform) and n.resources.get(resource)]

    def _lack(self, groups: list[Group], nodes: list[Node]) -> str | None:
        platform = groups[0].platform
        resource = resource_of(self._backends[platform])
        sizes = [int(node.resources[resource]) for node in self._usable(platform, nodes)]
        if not sizes:
            reasons = {
                f"{node.address}: {node.problem(platform) or f'Ray counts no {resource} there'}"
                for node in nodes
            }
            return (
                f"{groups[0].title} needs a Ray node that runs {platform!r}, and none does "
                f"({'; '.join(sorted(reasons)[:4])}). Add one, or change the stage's `platform`."
            )
        remedy = "Add nodes, or lower `num_replicas`, `devices` or the parallel degrees."
        if max(groups[0].bundles) > max(sizes):
            return (
                f"{groups[0].title} needs {max(groups[0].bundles)} {resource} for {platform!r} on "
                f"one node, and the largest has {max(sizes)}. {remedy}"
            )
        wanted = Counter(size for group in groups for size in group.bundles if size)
        for width in sorted(wanted):
            need = sum(count * (size // width) for size, count in wanted.items())
            if need > (room := sum(size // width for size in sizes)):
                unit = resource if width == 1 else f"sets of {width} {resource} on one node"
                return (
                    f"The stages on {platform!r} need {need} {unit}, and the Ray cluster has "
                    f"{room}. {remedy}"
                )
        return None

    def _wants(self, group: Group) -> str:
        resource = resource_of(self._backends[group.platform])
        sizes = " + ".join(map(str, group.bundles))
        return f"{sizes} {resource} for {group.platform!r}" if any(group.bundles) else "a node"

    def _quietest(self, group: Group, nodes: list[Node]) -> Node:
        """Ray would pack them all on one, since they reserve no core."""
        guests, twins = Counter[str](), Counter[str]()
        for other, held in self._held.copy().items():
            for node, size in zip(held.nodes, other.bundles, strict=False):  # Some may be waiting.
                guests[node.id] += size or 1
                twins[node.id] += other.stages == group.stages
        return min(nodes, key=lambda n: ((guests[n.id] + 1) / n.resources[CPU], twins[n.id]))

    def _threads(self, group: Group, devices: int, node: Node, nodes: list[Node]) -> int:
        resource, cores = resource_of(self._backends[group.platform]), node.resources.get(CPU, 1)
        if devices:  # Its part of the node.
            return max(int(cores * devices / node.resources[resource]), 1)
        on_cpu = [g for g in self._groups if self._backends[g.platform].device_type == "cpu"]
        claimed = sum(sum(own.bundles) for own in on_cpu)
        loose = sum(own.bundles.count(0) for own in on_cpu)
        whole = max(sum(own.resources[CPU] for own in self._usable(group.platform, nodes)), cores)
        here = max(math.ceil(loose * cores / whole), len(group.bundles))
        return max(int(cores * (1 - claimed / whole) / here), 1)


def _names(resource: str) -> list[str]:
    """Ascending. Ray lists a set, whose order differs from one process to the next."""
    names = map(str, ray.get_runtime_context().get_accelerator_ids().get(resource, ()))
    return sorted(names, key=lambda name: (len(name), name))
