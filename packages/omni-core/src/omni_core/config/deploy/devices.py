"""Gives each replica of a stage its devices, and decides whether it needs a process."""

import re
from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

from omni_core.config.table import Table, at
from omni_core.plugin.errors import InputError

Replicas = tuple[tuple[int, ...], ...]

MAX_DEVICES = 65_536
# An error points at the first of these that was given.
_CAUSES = ("devices", "num_replicas", "tensor_parallel_size", "parallel_config", "engine_args")


def parse_devices(value: object) -> list[int]:
    words = [str(item) for item in value] if isinstance(value, list) else str(value).split(",")
    if not words or not all(re.fullmatch(r"\s*[0-9]{1,5}\s*", word) for word in words):
        raise InputError(f'`devices` must be indices such as 0 or "0,1", not {value!r:.80}.')
    return [int(word) for word in words]


def width_of(values: Mapping[str, Any]) -> int:
    """How many accelerators one replica spans."""
    degrees = dict(values.get("engine_args") or {})
    degrees["tensor_parallel_size"] = values.get("tensor_parallel_size")
    degrees |= {name: n for name, n in values["parallel_config"].items() if n is not None}

    def product(*names: str) -> int:
        return prod(n for name in names if type(n := degrees.get(name)) is int and n > 0)

    sequence = max(
        product("sequence_parallel_size"),
        product("ulysses_degree", "ring_degree", "allgather_degree"),
    )
    others = product(*(f"{name}_parallel_size" for name in ("tensor", "pipeline", "data", "cfg")))
    shards = product("hsdp_shard_size", "hsdp_replicate_size")
    return max(sequence * others, shards, product("vae_patch_parallel_size"))


def assign(values: Table, on_cpu: bool, visible: int | None, ranks: int) -> Replicas:
    count, width, devices = values["num_replicas"], width_of(values), values["devices"]
    if devices is None and (on_cpu or count * width == 1):
        return ((),) * int(count)
    cause = next(key for key in _CAUSES if values.get(key) not in (None, 1, {}))
    with at(values.places[cause]):
        if count * width > MAX_DEVICES:
            raise InputError(f"{count} replicas, each {width} wide, need too many devices.")
        listed = devices or list(range(width))
        # A replica takes any number of cores, and one alone may see more devices than it spans.
        if (on_cpu and len(listed) % count == 0 and len(listed) >= count * ranks) or (
            count == 1 and len(listed) > width
        ):
            width = len(listed) // count
        if len(listed) == width:
            listed = [device + width * replica for replica in range(count) for device in listed]
        if len(listed) != count * width:
            raise InputError(
                f"`devices` lists {len(listed)}, for {count} replicas of width {width}. List "
                f"{count * width}, or the first replica's {width}."
            )
        if twice := [device for device, n in Counter(listed).items() if n > 1]:
            raise InputError(f"Device {twice[0]} is used twice. Give each replica its own devices.")
        if visible is not None and max(listed) >= visible:
            what = "core" if on_cpu else "device"
            raise InputError(
                f"Device {max(listed)} does not exist: {visible} {what}{'s' * (visible != 1)} can "
                f"be seen, counted from 0. Change `{cause}`."
            )
    if devices is None and count == 1:
        return ((),)
    return tuple(tuple(listed[start : start + width]) for start in range(0, len(listed), width))


def shares_process(
    values: Table, replicas: Replicas, on_cpu: bool, ranks: int, is_foreign: bool
) -> bool:
    """Unless told to, one process does not load the libraries of two platforms."""
    needs = {
        "parallel_config": ranks > 1,
        "num_replicas": len(replicas) > 1,
        "env": bool(values["env"]),
        "devices": bool(replicas[0]) and (on_cpu or replicas[0] != (0,)),
    }
    executor, key = values["distributed_executor_backend"], next(filter(needs.get, needs), None)
    if executor == "uni" and key:
        raise InputError(
            f"{values.places['distributed_executor_backend']}: `distributed_executor_backend: uni` "
            f"keeps the stage in this process, but `{key}` ({values.places[key]}) needs one of "
            "its own. Remove one of them."
        )
    return key is None and (executor == "uni" or (executor is None and not is_foreign))
