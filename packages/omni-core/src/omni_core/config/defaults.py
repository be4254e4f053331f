"""Turns a backend's `defaults` into layers of settings, and finds what is wrong with them.

A default's name is any key of a stage, which applies to the kinds that have that key, or "KEY.KIND"
for one kind alone. "kernel_order" and "kernel_order.ARCHITECTURE" are for kernel selection.
"""

from collections.abc import Collection, Mapping
from importlib import metadata

from omni_core.config import keys, quantization
from omni_core.config.family_values import resolve_family_keys
from omni_core.config.layers import (
    PIPELINE_PARTS,
    Layer,
    Precedence,
    checked_python_values,
    flattened,
)
from omni_core.config.resolver import SETTING_OF_KEY, SPELLINGS_BY_SETTING, resolve_layers
from omni_core.config.sources import ARGUMENT, Source, SourceKind
from omni_core.config.table import Table
from omni_core.config.validation import unknown_key
from omni_core.plugin import Default, InputError

STAGE_GROUP = "omni.stages"
_KERNEL_ORDER = "kernel_order"
_NOT_FOR_A_BACKEND = ("kind", "model", "platform", *keys.CONNECTION_KEYS)


def known_kinds() -> set[str]:
    """Returns the kinds of stage of omni, of the installed families and of `omni.stages`."""
    return {*keys.kinds_with_models(), *metadata.entry_points(group=STAGE_GROUP).names}


def default_layers(
    defaults: Mapping[str, Default], kind: str | None, wanted_keys: Collection[str]
) -> list[Layer]:
    """Returns a backend's defaults for `wanted_keys`: those for any kind, then those for `kind`.

    A backend may be newer than the core, so a name that is not known gets a warning, not an error.
    """
    for_any_kind, for_this_kind = Table(), Table()
    for name, default in defaults.items():
        key, _, its_kind = name.partition(".")
        problem = _problem_with_name(name)
        if problem is not None:
            keys.warn_once(f"The backend's default {name!r} is ignored. {problem}")
        elif key in wanted_keys and its_kind in ("", kind) and default.value is not None:
            source = Source(f"the platform's default: {default.reason}", SourceKind.PLATFORM)
            values = for_this_kind if its_kind else for_any_kind
            values.put(key, default.value, source)
    tables = [checked_python_values(values) for values in (for_any_kind, for_this_kind) if values]
    return [Layer(values, Precedence.DEFAULT, is_for_all_stages=True) for values in tables]


def problems_with_defaults(defaults: Mapping[str, Default]) -> list[str]:
    """Returns a sentence for each default with an unknown name or a wrong value, for conformance.

    The kernels that "kernel_order" lists are not checked here.
    """
    problems = []
    values_by_kind: dict[str, Table] = {"": Table(ARGUMENT)}
    for name, default in defaults.items():
        key, _, kind = name.partition(".")
        problem = _problem_with_name(name)
        if problem is not None:
            problems.append(f"Its default {name!r} is wrong. {problem}")
        elif key != _KERNEL_ORDER and default.value is not None:
            # An argument's error says only what is wrong, with no place before it.
            values_by_kind.setdefault(kind, Table(ARGUMENT)).put(key, default.value, ARGUMENT)
    for kind, values in values_by_kind.items():
        below = values_by_kind[""] if kind else Table()
        problems += _problems_with_values(kind, values, below)
    return list(dict.fromkeys(problems))


def _problem_with_name(name: str) -> str | None:
    key, _, kind = name.partition(".")
    if key == _KERNEL_ORDER:
        return None
    if key in _NOT_FOR_A_BACKEND:
        return f"`{key}` says what a stage is, which is not for a backend to choose. Remove it."
    if key in quantization.SPELLINGS:
        return "Quantization changes results, so only a user may turn it on. Remove it."
    if SETTING_OF_KEY.get(key) in PIPELINE_PARTS:
        return f"`{key}` changes the model, so only a user may set it. Remove it."
    # The usual names are known without looking at any plugin.
    if key in keys.core_keys_of(kind or None) and (not kind or kind in keys.KINDS):
        return None
    if key not in keys.keys_of(None):
        return str(unknown_key("key", key, {*keys.keys_of(None), _KERNEL_ORDER}))
    if kind and kind not in known_kinds():
        return str(unknown_key("kind of stage", kind, known_kinds()))
    if kind and key not in keys.keys_of(kind):
        return f"A {kind} stage has no key `{key}`. Remove it."
    return None


def _problems_with_values(kind: str, values: Table, below: Table) -> list[str]:
    """Resolves one kind's defaults on top of `below`, a setting at a time to find every problem."""
    keys_by_setting: dict[str, list[str]] = {}
    for key in values:
        keys_by_setting.setdefault(SETTING_OF_KEY.get(key, key), []).append(key)
    problems = []
    for setting, its_keys in keys_by_setting.items():
        spellings = SPELLINGS_BY_SETTING.get(setting, its_keys)
        try:
            tables = [checked_python_values(table.only(spellings)) for table in (below, values)]
            layers = [Layer(table, Precedence.DEFAULT) for table in tables]
            resolve_layers(layers)
            if setting in keys.family_keys():
                resolve_family_keys(None, flattened(layers))
        except InputError as error:
            name = f"{its_keys[0]}.{kind}" if kind else its_keys[0]
            problems.append(f"Its default {name!r} is wrong. {error}")
    return problems
