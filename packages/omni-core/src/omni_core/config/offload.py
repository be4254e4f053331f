"""Every spelling of offload, as the one value that guards read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from omni_core.config.values import switch, table
from omni_core.options.checks import whole_number
from omni_core.plugin.errors import InputError, unknown

ROLES = ("dit", "text_encoder")
STRATEGIES = ("none", "module", "layer", "distributed-layer")
_MODES = ("module", "layer")
_TRANSFERS = ("rank-local", "allgather")
_EXAMPLE = '{"mode": "layer", "components": ["dit"]}'


@dataclass(frozen=True, kw_only=True)
class Offload:
    mode: str = "none"
    """"none", "module", "layer", or "auto" until a plan replaces it."""
    components: tuple[str, ...] = ()
    """Of `ROLES`, and "vae", which the compact form cannot name."""
    resident_layers: int = 0
    allgather: tuple[str, ...] = ()
    pin_memory: bool = True

    @property
    def strategy(self) -> str:
        return "distributed-layer" if self.allgather or self.resident_layers else self.mode

    def compact(self) -> dict[str, Any] | None:
        if self.mode not in _MODES:
            return None
        options: dict[str, Any] = {
            role: {"weight_transfer": "allgather"} for role in self.allgather
        }
        if self.resident_layers:
            options["dit"] = {"resident_layers": self.resident_layers}
        return {
            "mode": self.mode,
            "components": [role for role in self.components if role in ROLES],
            **({"layer_options": options} if options else {}),
            "pin_memory": self.pin_memory,
        }


# Of several, the last wins.
LEGACY = {
    "enable_cpu_offload": Offload(mode="module", components=(*ROLES, "vae")),
    "enable_layerwise_offload": Offload(mode="layer", components=ROLES),
    "enable_distributed_layerwise_offload": Offload(
        mode="layer", components=ROLES, allgather=("dit",)
    ),
}
SPELLINGS = ("offload", "diffusion_offload_config", *LEGACY)


def parse_offload(given: Mapping[str, object]) -> Offload | None:
    """`given` holds any of `SPELLINGS`. Those that are set must agree."""
    flags = [name for name in LEGACY if name in given and switch(name, given[name])]
    spelled = {name: _parse(name, given[name]) for name in SPELLINGS[:2] if name in given}
    if not spelled:
        return LEGACY[flags[-1]] if flags else None
    name, value = spelled.popitem()
    if spelled and spelled["offload"] != value and given["offload"] != value.mode:
        raise InputError(f"`offload` and `{name}` disagree. Give only one of them.")
    if flags and LEGACY[flags[-1]].strategy != value.strategy:
        raise InputError(
            f"`{flags[-1]}` asks for {LEGACY[flags[-1]].strategy} offload, and `{name}` for "
            f"{value.strategy}. Give only one of them."
        )
    return value


def _parse(name: str, value: object) -> Offload:
    if isinstance(value, bool):
        return Offload(mode="auto" if value else "none")
    if name == "offload" and isinstance(value, str) and not value.lstrip().startswith(("{", "'")):
        if value not in ("auto", "none", *_MODES):
            raise unknown("offload", value, ("auto", "none", *_MODES))
        return Offload(mode=value, components=ROLES if value in _MODES else ())
    form = table(name, value, ("mode", "components", "layer_options", "pin_memory"), _EXAMPLE)
    if "mode" not in form:
        raise InputError(f"`{name}` has no `mode`. Write it like {_EXAMPLE}.")
    if form["mode"] not in _MODES:
        raise unknown("offload mode", form["mode"], _MODES)
    roles = form.get("components", ROLES)
    if not isinstance(roles, list | tuple) or not roles:
        raise InputError(f"`components` must be a list of {' or '.join(ROLES)}, not {roles!r}.")
    for role in roles:
        if role not in ROLES:
            raise unknown("offload component", role, ROLES)
    offload = Offload(
        mode=form["mode"],
        components=tuple(role for role in ROLES if role in roles),
        pin_memory=switch("pin_memory", form.get("pin_memory", True)),
    )
    options = table("layer_options", form.get("layer_options", {}), ROLES, '{"dit": {...}}')
    for role in sorted(options):
        offload = _with_options(offload, role, options[role])
    return offload


def _with_options(offload: Offload, role: str, value: object) -> Offload:
    if offload.mode != "layer":
        raise InputError("`layer_options` has no effect in module mode. Leave it out.")
    if role not in offload.components:
        raise InputError(f"`layer_options` names {role}, which is not in `components`. Add it.")
    name, example = f"layer_options.{role}", '{"resident_layers": 4}'
    options = table(name, value, ("weight_transfer", "resident_layers"), example)
    if (transfer := options.get("weight_transfer", "rank-local")) not in _TRANSFERS:
        raise unknown("weight_transfer", transfer, _TRANSFERS)
    resident = whole_number("resident_layers", options.get("resident_layers", 0), 0, 10_000)
    if resident and role != "dit":
        raise InputError(f"`resident_layers` is only for dit. Leave it out of `{name}`.")
    if resident and transfer == "allgather":
        raise InputError("`resident_layers` cannot be combined with allgather. Choose one.")
    gathered = (role,) if transfer == "allgather" else ()
    return replace(
        offload,
        resident_layers=offload.resident_layers + resident,
        allgather=offload.allgather + gathered,
    )
