"""Divides a deployment's Ray replicas into placement groups.

A device index names the same device in every stage of a platform, as on one machine. So the
devices that one process spans, and those of any process that shares one, make a bundle, which is on
one node. The bundles of one replica's ranks make a group.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from omni_core.config.deploy.devices import devices_per_replica
from omni_core.config.deploy.resolved import StageConfig
from omni_core.runtime.executors.placement import ProcessKey, devices_by_rank

_ReplicaDevices = dict[ProcessKey, Sequence[int]]
"""The devices of each rank of one replica."""


@dataclass(eq=False)
class GroupLayout:
    """A GroupLayout is the shape of one placement group."""

    platform: str
    bundles: list[int]
    """How many devices each bundle has. With none, its process shares a node's cores."""
    stages: set[int] = field(default_factory=set)

    @property
    def title(self) -> str:
        """Names its stages, for a message."""
        return f"Stage {' with stage '.join(map(str, sorted(self.stages)))}"


class BundleSlot(NamedTuple):
    """A BundleSlot is where one process goes: a bundle of a group, and some of its devices."""

    group: GroupLayout
    bundle: int
    devices: tuple[int, ...]
    """Positions in the bundle."""


def lay_out(
    stages: Sequence[StageConfig], is_cpu: Callable[[str], bool]
) -> dict[ProcessKey, BundleSlot]:
    """Returns the slot of every rank. `is_cpu` says whether a platform's devices are cores."""
    slots: dict[ProcessKey, BundleSlot] = {}
    for platform in dict.fromkeys(stage.platform for stage in stages):
        on_platform = [stage for stage in stages if stage.platform == platform]
        with_devices = []
        for replica in _replicas_of(on_platform, is_cpu(platform)):
            if any(replica.values()):
                with_devices.append(replica)
            else:
                slots |= _slots_on_shared_cores(platform, replica)
        slots |= _slots_on_devices(platform, with_devices)
    return slots


def _replicas_of(stages: Sequence[StageConfig], on_cpu: bool) -> Iterator[_ReplicaDevices]:
    for stage in stages:
        for index, devices in enumerate(stage.replicas):
            if not devices and not on_cpu:
                devices = tuple(range(devices_per_replica(stage.values)))
            ranks = devices_by_rank(devices, stage.parallel.size, on_cpu)
            yield {(stage.stage_id, index, rank): ranks[rank] for rank in range(len(ranks))}


def _slots_on_shared_cores(platform: str, replica: _ReplicaDevices) -> dict[ProcessKey, BundleSlot]:
    stage_ids = {stage_id for stage_id, _, _ in replica}
    group = GroupLayout(platform, [0] * len(replica), stage_ids)
    return {key: BundleSlot(group, rank, ()) for rank, key in enumerate(replica)}


def _slots_on_devices(
    platform: str, replicas: list[_ReplicaDevices]
) -> dict[ProcessKey, BundleSlot]:
    processes: _ReplicaDevices = {}
    for replica in replicas:
        processes |= replica
    bundle_of = _merge_overlapping(processes.values())
    group_of = _merge_overlapping(list(chain(*replica.values())) for replica in replicas)
    groups: dict[tuple[int, ...], GroupLayout] = {}
    slots = {}
    for key, devices in processes.items():
        group_devices = group_of[devices[0]]
        bundle = bundle_of[devices[0]]
        bundles = sorted({bundle_of[device] for device in group_devices})
        group = groups.setdefault(group_devices, GroupLayout(platform, list(map(len, bundles))))
        stage_id, _, _ = key
        group.stages.add(stage_id)
        slots[key] = BundleSlot(group, bundles.index(bundle), tuple(map(bundle.index, devices)))
    return slots


def _merge_overlapping(device_sets: Iterable[Collection[int]]) -> dict[int, tuple[int, ...]]:
    """Returns, for each device, the union of all the sets that a chain of overlaps joins it to."""
    union_of: dict[int, tuple[int, ...]] = {}
    for devices in device_sets:
        merged = set(devices)
        for device in devices:
            merged.update(union_of.get(device, ()))
        union = tuple(sorted(merged))
        union_of |= dict.fromkeys(union, union)
    return union_of
