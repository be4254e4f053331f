"""Gives each replica of a stage its devices, and decides whether it needs a process."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

from omni_core.config.keys import EXECUTOR
from omni_core.config.table import Table, located
from omni_core.plugin.errors import InputError

Replicas = tuple[tuple[int, ...], ...]
"""Each replica's devices."""

MAX_DEVICES = 65_536
_KEYS_THAT_NEED_DEVICES = (
    "devices",
    "num_replicas",
    "tensor_parallel_size",
    "parallel_config",
    "engine_args",
)
"""An error about devices points at the first of these keys that was given."""


def devices_per_replica(values: Mapping[str, Any]) -> int:
    """Returns how many accelerators one replica of a stage spans."""
    degrees = dict(values.get("engine_args") or {})
    degrees["tensor_parallel_size"] = values.get("tensor_parallel_size")
    for name, degree in values["parallel_config"].items():
        if degree is not None:
            degrees[name] = degree

    def product(*names: str) -> int:
        # vLLM's arguments have not been validated, and -1 shards stands for "all that fit".
        factors = [degrees.get(name) for name in names]
        return prod(factor for factor in factors if type(factor) is int and factor > 0)

    sequence = max(
        product("sequence_parallel_size"),
        product("ulysses_degree", "ring_degree", "allgather_degree"),
    )
    others = product(
        "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "cfg_parallel_size"
    )
    shards = product("hsdp_shard_size", "hsdp_replicate_size")
    return max(sequence * others, shards, product("vae_patch_parallel_size"))


def assign(values: Table, on_cpu: bool, visible: int | None, ranks: int) -> Replicas:
    """Returns each replica's devices. An empty tuple stands for a replica that is not confined.

    Args:
        visible: How many devices exist, or None if that cannot be known here.
        ranks: How many processes one replica has.
    """
    count: int = values["num_replicas"]
    width, devices = devices_per_replica(values), values["devices"]
    if devices is None and (on_cpu or count * width == 1):
        return ((),) * count
    cause = next(key for key in _KEYS_THAT_NEED_DEVICES if values.get(key) not in (None, 1, {}))
    with located(values.sources[cause]):
        if count * width > MAX_DEVICES:
            raise InputError(f"{count} replicas, each {width} wide, need too many devices.")
        listed = devices or list(range(width))
        # A replica takes any number of cores, and one alone may see more devices than it spans.
        shares_out_cores = on_cpu and len(listed) % count == 0 and len(listed) >= count * ranks
        if shares_out_cores or (count == 1 and len(listed) > width):
            width = len(listed) // count
        replicas = _split(listed, count, width)
        highest = max(map(max, replicas))
        if visible is not None and highest >= visible:
            noun = "core" if on_cpu else "device"
            existing = f"1 {noun}" if visible == 1 else f"{visible} {noun}s"
            raise InputError(
                f"Device {highest} does not exist: {existing} can be seen, counted from 0. "
                f"Change `{cause}`."
            )
    return ((),) if devices is None and count == 1 else replicas


def _split(listed: list[int], count: int, width: int) -> Replicas:
    """Splits the listed devices among `count` replicas, in order."""
    if len(listed) == width:  # These are the first replica's, and the others' follow on.
        listed = [device + width * replica for replica in range(count) for device in listed]
    if len(listed) != count * width:
        raise InputError(
            f"`devices` lists {len(listed)}, for {count} replicas of width {width}. List "
            f"{count * width}, or the first replica's {width}."
        )
    for device, uses in Counter(listed).items():
        if uses > 1:
            raise InputError(f"Device {device} is used twice. Give each replica its own devices.")
    return tuple(tuple(listed[start : start + width]) for start in range(0, len(listed), width))


def shares_process(
    values: Table, replicas: Replicas, on_cpu: bool, ranks: int, is_on_other_platform: bool
) -> bool:
    """Returns whether a stage runs in the calling process, and not in workers."""
    key = _key_that_needs_workers(values, replicas, on_cpu, ranks)
    if values[EXECUTOR] != "uni":
        # Unless told to, one process does not load the libraries of two platforms.
        return key is None and values[EXECUTOR] is None and not is_on_other_platform
    if key is not None:
        raise values.sources[EXECUTOR].refusal(
            f"`{EXECUTOR}: uni` keeps the stage in this process, but `{key}` "
            f"({values.sources[key]}) needs one of its own. Remove one of them."
        )
    return True


def _key_that_needs_workers(
    values: Table, replicas: Replicas, on_cpu: bool, ranks: int
) -> str | None:
    if ranks > 1:
        return "parallel_config" if values["parallel_config"] else "tensor_parallel_size"
    if len(replicas) > 1:
        return "num_replicas"
    if values["env"]:
        return "env"
    if replicas[0] and (on_cpu or replicas[0] != (0,)):
        return "devices"
    return None
