"""Divides a deployment's Ray replicas into placement groups.

A device index names the same device in every stage of a platform, as on one machine. So the
devices that one process spans, and those of any process that shares one, make a bundle, which is on
one node. The bundles of one replica's ranks make a group.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from omni_core.config.deploy.devices import width_of
from omni_core.config.deploy.resolved import StageConfig
from omni_core.runtime.executors.placement import by_rank

Key = tuple[int, int, int]
"""Stage, replica and rank."""


@dataclass(eq=False)
class Group:
    platform: str
    bundles: list[int]
    """How many devices each has. With none, its process shares a node's cores."""
    stages: set[int] = field(default_factory=set)

    @property
    def title(self) -> str:
        return f"Stage {' with stage '.join(map(str, sorted(self.stages)))}"


class Spot(NamedTuple):
    group: Group
    bundle: int
    devices: tuple[int, ...]
    """Positions in the bundle."""


def lay_out(stages: Sequence[StageConfig], is_cpu: Callable[[str], bool]) -> dict[Key, Spot]:
    spots: dict[Key, Spot] = {}
    for platform in dict.fromkeys(stage.platform for stage in stages):
        replicas: list[dict[Key, Sequence[int]]] = []
        for stage in (stage for stage in stages if stage.platform == platform):
            for index, devices in enumerate(stage.replicas):
                if not (devices or is_cpu(platform)):
                    devices = tuple(range(width_of(stage.values)))
                ranks = by_rank(devices, stage.parallel.size, is_cpu(platform))
                own = {(stage.stage_id, index, rank): ranks[rank] for rank in range(len(ranks))}
                if devices:
                    replicas.append(own)
                else:
                    group = Group(platform, [0] * len(own), {stage.stage_id})
                    spots |= {key: Spot(group, key[2], ()) for key in own}
        spots |= _with_devices(platform, replicas)
    return spots


def _with_devices(platform: str, replicas: list[dict[Key, Sequence[int]]]) -> dict[Key, Spot]:
    processes = {key: devices for replica in replicas for key, devices in replica.items()}
    bundle_of = _joined(processes.values())
    group_of = _joined([d for devices in own.values() for d in devices] for own in replicas)
    groups: dict[tuple[int, ...], Group] = {}
    spots = {}
    for key, devices in processes.items():
        whole, bundle = group_of[devices[0]], bundle_of[devices[0]]
        bundles = sorted({bundle_of[device] for device in whole})
        group = groups.setdefault(whole, Group(platform, list(map(len, bundles))))
        group.stages.add(key[0])
        spots[key] = Spot(group, bundles.index(bundle), tuple(map(bundle.index, devices)))
    return spots


def _joined(sets: Iterable[Collection[int]]) -> dict[int, tuple[int, ...]]:
    """For each member, the union of all the sets that overlaps chain it to."""
    unions: dict[int, tuple[int, ...]] = {}
    for own in sets:
        union = tuple(sorted({other for member in own for other in unions.get(member, (member,))}))
        unions |= dict.fromkeys(union, union)
    return unions
