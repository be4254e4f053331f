"""Defines the frozen record that an `omni.backends` entry point resolves to."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Self

from omni_core.plugin.errors import OmniError
from omni_core.plugin.host import Host

CONTRACT = (1, 5)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A Finding is a probe's answer: whether the hardware is here and ready, and why."""

    present: bool
    """The hardware is here, and not hidden by the user."""
    reason: str
    remedy: str = ""
    ready: bool = True
    """False when the hardware is present but software that it needs is not."""
    uncertain: bool = False
    """True when it is not `present` only because the probe cannot tell. The user then hears the
    reason, unless an accelerator is usable."""


@dataclass(frozen=True)
class Default:
    """A Default is a platform's choice for one setting, with the reason that users are shown."""

    value: object
    reason: str


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A Backend tells omni how to detect one vendor's hardware, and how to run on it.

    Creating one registers nothing, and must import neither torch nor a vendor library.
    """

    name: str
    contract: str
    """The "major.minor" it was written for. A literal, never imported from the core."""
    device_type: str
    """torch's name for its devices. Several backends may share one."""
    priority: int
    """The highest wins. Any accelerator outranks any backend whose device type is "cpu"."""
    probe: Callable[[Host], Finding]
    factory: Callable[[], object]
    """Imports the implementation and returns an `omni_core.api.Platform`."""
    defaults: Mapping[str, Default] = field(default_factory=dict)
    """A default for any key of a stage in a deploy file, which applies to the kinds that have that
    key. "KEY.KIND" is for one kind alone. "kernel_order" lists the kernels' names with the best
    first, and "kernel_order.ARCHITECTURE" is for one architecture."""
    stages: Mapping[str, str] = field(default_factory=dict)
    """By kind, the "module:name" of a factory that replaces omni's own stage on this backend. It
    is called with a `StageSetup`. A model whose family has a stage of its own keeps that one."""
    visibility_variable: str = ""
    """The environment variable that limits a process to some of the devices."""
    visibility_fallbacks: tuple[str, ...] = ()
    """Variables that its runtime reads in place of that one while it is unset, in that order."""
    collective_backend: str = "gloo"
    """Its name in torch.distributed."""

    def __new__(cls, **fields: object) -> Self:
        # Another contract may have other fields. Name the versions, not the first such field.
        if "contract" in fields:
            check_contract(fields["contract"])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        object.__setattr__(self, "defaults", MappingProxyType(dict(self.defaults)))
        object.__setattr__(self, "stages", MappingProxyType(dict(self.stages)))


def with_default_dtype(backend: Backend, dtype: Default | None) -> Backend:
    """Returns the record with another default dtype for every kind of stage, if one is given."""
    if dtype is None:
        return backend
    others = {
        name: default
        for name, default in backend.defaults.items()
        if name.partition(".")[0] != "dtype"
    }
    return replace(backend, defaults={"dtype": dtype, **others})


def check_contract(version: object) -> None:
    """Refuses a plugin whose contract version this core does not implement."""
    match = re.fullmatch(r"(\d+)\.(\d+)", version) if isinstance(version, str) else None
    if not match:
        raise OmniError(f'its contract version is {version!r}, not a string such as "1.0"')
    major, minor = map(int, match.groups())
    if major != CONTRACT[0] or minor > CONTRACT[1]:
        older = "omni-core" if (major, minor) > CONTRACT else "the plugin"
        raise OmniError(
            f"it was written for plugin contract {version}, and this omni-core implements "
            f"{CONTRACT[0]}.{CONTRACT[1]}; upgrade {older}"
        )
