"""Finds the installed model families, and imports their code when it is first needed."""

import logging
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import metadata
from typing import Any, Literal

from omni_core.plugin.errors import OmniError, summarize
from omni_core.plugin.family import Family, Recipe

log = logging.getLogger("omni_core")

FAMILY_GROUP = "omni.families"

TableName = Literal[
    "fusions",
    "ulysses_plans",
    "tensor_plans",
    "cfg_plans",
    "step_caches",
    "vae_adapters",
    "lora_converters",
    "pipeline_traits",
    "conformance_models",
]


@dataclass(frozen=True)
class InstalledFamily:
    """A family's record, and the distribution that it came from."""

    record: Family
    package: str

    def load(self, reference: str) -> Any:
        """Imports one of the record's references."""
        return load_reference(reference, f"The family {self.record.name!r}", self.package)


def load_reference(reference: str, owner: str, package: str) -> Any:
    """Imports "module:name" for a plugin. `owner` opens any error, as in "The family 'x'"."""
    try:
        return pkgutil.resolve_name(reference)
    except (Exception, SystemExit) as error:  # Some vendor libraries exit when they are unhappy.
        raise OmniError(
            f"{owner}, of the package {package}, cannot be imported ({summarize(error)}). "
            "Install what it needs, or use another."
        ) from error


@cache
def installed_families() -> tuple[InstalledFamily, ...]:
    """Returns the families in order of their names. A broken one is left out, with a warning."""
    families: list[InstalledFamily] = []
    entries = metadata.entry_points(group=FAMILY_GROUP)
    # omni's own come first, so that another package cannot take one of their names.
    for entry in sorted(entries, key=lambda entry: package_of(entry) != "omni-core"):
        package = package_of(entry)
        try:
            record = entry.load()
            _check_record(record, entry, families)
        except (Exception, SystemExit) as error:
            log.warning(
                "The family %r is not usable: %s. Reinstall, upgrade or uninstall %s.",
                entry.name,
                summarize(error),
                package,
            )
        else:
            families.append(InstalledFamily(record, package))
    return tuple(sorted(families, key=lambda family: family.record.name))


def installed_recipes() -> dict[str, Recipe]:
    """Returns every family's recipes, by name."""
    families = installed_families()
    return {recipe.name: recipe for family in families for recipe in family.record.recipes}


def installed_topologies() -> dict[str, list[Mapping[str, Any]]]:
    """Returns the keys of each stage of each `pipeline` that some family knows."""
    return {
        name: [{"kind": stage} if isinstance(stage, str) else stage for stage in stages]
        for family in installed_families()
        for name, stages in family.record.topologies.items()
    }


@cache
def family_table(name: TableName) -> Mapping[str, Any]:
    """Returns one kind of table, merged from every family that has one.

    A table that cannot be imported is left out, with a warning, so that one broken package does
    not stop the models of the others. So is an entry that another family has already given.
    """
    merged: dict[str, Any] = {}
    for family in sorted(installed_families(), key=lambda family: family.package != "omni-core"):
        reference = getattr(family.record, name)
        if reference is None:
            continue
        try:
            table = family.load(reference)
        except OmniError as error:
            log.warning("%s", error)
            continue
        for key, entry in table.items():
            if merged.setdefault(key, entry) is not entry:
                log.warning(
                    "The entry %r in the %s of the family %r is not used, since another family "
                    "has one. Remove one of them.",
                    key,
                    name,
                    family.record.name,
                )
    return merged


def package_of(entry: metadata.EntryPoint) -> str:
    """Returns the name of the distribution that an entry point belongs to."""
    return _distribution_name(entry.dist) if entry.dist else entry.module


@lru_cache(maxsize=16)
def _distribution_name(distribution: metadata.Distribution) -> str:
    return distribution.name  # Each read parses its whole metadata file again.


def _check_record(
    record: object, entry: metadata.EntryPoint, earlier: list[InstalledFamily]
) -> None:
    if not isinstance(record, Family):
        raise OmniError(f"{entry.value} is not an omni_core.plugin.Family")
    if record.name != entry.name:
        raise OmniError(f"its record is named {record.name!r}, unlike its entry point")
    for recipe in record.recipes:
        if not recipe.path.is_file():
            raise OmniError(f"its recipe {recipe.path} is missing")
    recipe_names = {recipe.name for recipe in record.recipes}
    for other in earlier:
        if other.record.name == record.name:
            raise OmniError(f"{other.package} has a family of the same name")
        if shared := sorted(record.topologies.keys() & other.record.topologies.keys()):
            raise OmniError(f"{other.package} also has a pipeline named {shared[0]!r}")
        for recipe in other.record.recipes:
            if recipe.name in recipe_names:
                raise OmniError(f"{other.package} also has a recipe named {recipe.name!r}")
