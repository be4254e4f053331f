"""Reads every spelling of the offload setting into one `Offload` value.

Which strategies exist depends on the platform, so a name is only checked once that is open.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from omni_core.config.table import SettingError
from omni_core.config.values import read_mapping, read_switch
from omni_core.options.checks import whole_number
from omni_core.plugin.errors import InputError, unknown

ROLES = ("dit", "text_encoder")
"""The roles of the components that are offloaded by default."""
STRATEGIES = ("none", "module", "layer", "distributed-layer")
"""The names with which a model may declare what it supports."""
RESERVED_MODES = ("auto", "none")
"""The values of `offload` that name no strategy."""

_STRATEGY_NAME = re.compile(r"[A-Za-z][\w.-]*")
_TRANSFERS = ("rank-local", "allgather")
_MAX_RESIDENT_LAYERS = 10_000
_EXAMPLE = '{"mode": "layer", "components": ["dit"]}'


@dataclass(frozen=True, kw_only=True)
class Offload:
    """An Offload is the resolved setting: which strategy places the weights, and its options."""

    mode: str = "none"
    """A strategy's name, "none", or "auto" until a plan replaces it."""
    components: tuple[str, ...] = ()
    """The roles to offload: any of `ROLES`, and "vae", which the compact form cannot name."""
    resident_layers: int = 0
    allgather: tuple[str, ...] = ()
    """The roles of which each rank keeps only a share on the host."""
    pin_memory: bool = True
    instance: Any = field(default=None, compare=False, repr=False)
    """The strategy itself, if `optimize` was given one in place of a name."""

    @property
    def strategy(self) -> str:
        """The name that a model's declaration must list for this offload to be allowed."""
        if self.mode == "layer" and (self.allgather or self.resident_layers):
            return "distributed-layer"
        return self.mode

    def compact(self) -> dict[str, Any] | None:
        """Returns it as a `diffusion_offload_config`, or None if it names no strategy."""
        if self.mode in RESERVED_MODES:
            return None
        layer_options: dict[str, Any] = {
            role: {"weight_transfer": "allgather"} for role in self.allgather
        }
        if self.resident_layers:
            layer_options["dit"] = {"resident_layers": self.resident_layers}
        return {
            "mode": self.mode,
            "components": [role for role in self.components if role in ROLES],
            **({"layer_options": layer_options} if layer_options else {}),
            "pin_memory": self.pin_memory,
        }


LEGACY = {
    "enable_cpu_offload": Offload(mode="module", components=(*ROLES, "vae")),
    "enable_layerwise_offload": Offload(mode="layer", components=ROLES),
    "enable_distributed_layerwise_offload": Offload(
        mode="layer", components=ROLES, allgather=("dit",)
    ),
}
"""vLLM-Omni's switches. If several are on, the last of them in this table wins."""
SPELLINGS = ("offload", "diffusion_offload_config", *LEGACY)


def parse_offload(values: Mapping[str, object]) -> Offload | None:
    """Returns the offload that any of `SPELLINGS` ask for, or None. Those given must agree."""
    flags = [flag for flag in LEGACY if flag in values and read_switch(flag, values[flag])]
    keys = [key for key in ("offload", "diffusion_offload_config") if key in values]
    if not keys:
        return LEGACY[flags[-1]] if flags else None
    parsed = {key: _parse(key, values[key]) for key in keys}
    key = keys[-1]
    offload = parsed[key]
    # `offload` may give just the mode of the fuller `diffusion_offload_config`.
    if "offload" in parsed and parsed["offload"] != offload and values["offload"] != offload.mode:
        raise InputError(f"`offload` and `{key}` disagree. Give only one of them.")
    if flags and LEGACY[flags[-1]].strategy != offload.strategy:
        raise InputError(
            f"`{flags[-1]}` asks for {LEGACY[flags[-1]].strategy} offload, and `{key}` for "
            f"{offload.strategy}. Give only one of them."
        )
    return offload


def _parse(key: str, value: object) -> Offload:
    if isinstance(value, bool):
        return Offload(mode="auto" if value else "none")
    if key == "offload" and isinstance(value, str) and not value.lstrip().startswith(("{", "'")):
        if value in RESERVED_MODES:
            return Offload(mode=value)
        if not _STRATEGY_NAME.fullmatch(value):
            raise unknown("offload", value, (*RESERVED_MODES, "module", "layer"))
        return Offload(mode=value, components=ROLES)
    return _parse_mapping(key, value)


def _parse_mapping(key: str, value: object) -> Offload:
    form = read_mapping(key, value, ("mode", "components", "layer_options", "pin_memory"), _EXAMPLE)
    if "mode" not in form:
        raise InputError(f"`{key}` has no `mode`. Write it like {_EXAMPLE}.")
    mode = form["mode"]
    if not isinstance(mode, str) or mode in RESERVED_MODES or not _STRATEGY_NAME.fullmatch(mode):
        raise SettingError(unknown("offload mode", mode, ("module", "layer")), "mode")
    roles = form.get("components", ROLES)
    if not isinstance(roles, list | tuple) or not roles:
        raise SettingError(
            f"`components` must be a list of {' or '.join(ROLES)}, not {roles!r}.", "components"
        )
    for role in roles:
        if role not in ROLES:
            raise SettingError(unknown("offload component", role, ROLES), "components")
    offload = Offload(
        mode=mode,
        components=tuple(role for role in ROLES if role in roles),
        pin_memory=read_switch("pin_memory", form.get("pin_memory", True)),
    )
    layer_options = read_mapping(
        "layer_options", form.get("layer_options", {}), ROLES, '{"dit": {...}}'
    )
    for role in sorted(layer_options):
        offload = _with_layer_options(offload, role, layer_options[role])
    return offload


def _with_layer_options(offload: Offload, role: str, value: object) -> Offload:
    if offload.mode == "module":
        raise SettingError(
            "`layer_options` has no effect in module mode. Leave it out.", "layer_options"
        )
    if role not in offload.components:
        raise SettingError(
            f"`layer_options` names {role}, which is not in `components`. Add it.", "layer_options"
        )
    key = f"layer_options.{role}"
    options = read_mapping(
        key, value, ("weight_transfer", "resident_layers"), '{"resident_layers": 4}'
    )
    transfer = options.get("weight_transfer", "rank-local")
    if transfer not in _TRANSFERS:
        raise SettingError(unknown("weight_transfer", transfer, _TRANSFERS), "weight_transfer")
    try:
        resident_layers = whole_number(
            "resident_layers", options.get("resident_layers", 0), 0, _MAX_RESIDENT_LAYERS
        )
    except InputError as error:
        raise SettingError(error, "resident_layers") from None
    if resident_layers and role != "dit":
        raise SettingError(
            f"`resident_layers` is only for dit. Leave it out of `{key}`.", "resident_layers"
        )
    if resident_layers and transfer == "allgather":
        raise SettingError(
            "`resident_layers` cannot be combined with allgather. Choose one.", "resident_layers"
        )
    if transfer == "allgather":
        return replace(offload, allgather=(*offload.allgather, role))
    return replace(offload, resident_layers=offload.resident_layers + resident_layers)
