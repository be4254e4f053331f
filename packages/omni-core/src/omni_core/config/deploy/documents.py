"""Finds the files that a deployment is made of: a recipe, a deploy file and their bases."""

import os
from importlib import metadata
from pathlib import Path

from omni_core.config.deploy.check import check, near_miss
from omni_core.config.deploy.reader import read
from omni_core.config.deploy.schema import VERSION, DeployFile
from omni_core.config.table import Table, at
from omni_core.plugin.discovery import GROUP, known_backends
from omni_core.plugin.errors import InputError
from omni_core.plugin.families import installed_recipes, installed_topologies

MAX_BASES = 16

Chain = list[Table]
"""A file after the files that it inherits from."""


def recipes() -> dict[str, Path]:
    return {name: recipe.path for name, recipe in sorted(installed_recipes().items())}


def names_deployment(model: str) -> bool:
    """Whether MODEL is a recipe or a deploy file. A folder of that name wins."""
    named = model in recipes() or model.lower().endswith((".yaml", ".yml"))
    return named and not os.path.isdir(model)  # noqa: PTH112  Path raises for a long name.


def load(model: str | None, deploy: str | None) -> tuple[list[Chain], str | None]:
    """The files, low to high, and MODEL if it is a model."""
    names = [] if deploy is None else [deploy]
    if model is not None and names_deployment(model):
        names, model = [model, *names], None
    chains = [_chain(name) for name in names]
    top = top_level(chains)
    if (pipeline := top.get("pipeline")) and pipeline not in installed_topologies():
        place = top.places["pipeline"]
        if near := near_miss(pipeline, recipes(), 0.8):
            raise InputError(f"{place}: Unknown pipeline {pipeline!r}. Did you mean {near!r}?")
        if names[0] in recipes() and names[0] != pipeline:
            raise InputError(f"{place}: `pipeline` is {pipeline}, not {names[0]}. Name only one.")
        if pipeline in recipes() and pipeline not in names:
            chains.insert(0, _recipe(pipeline))
    return chains, model


def top_level(chains: list[Chain]) -> Table:
    top = Table()
    for chain in chains:
        for file in chain:
            top = top.merged(file, deep=["connectors"])
    return top


def entries(section: Table | None) -> list[Table]:
    """The stages of a file, or of one of its overlays."""
    return (section or Table()).get("stages") or []


def overlays(file: Table) -> Table:
    return file.get("platforms") or Table()


def _recipe(name: str) -> Chain:
    return [_checked(read(recipes()[name], f"recipes/{name}.yaml"))]


def _chain(name: str) -> Chain:
    if name in recipes() and not Path(name).is_file():
        return _recipe(name)
    path = os.path.expanduser(name)  # noqa: PTH111  Path raises for an unknown user.
    chain, paths = [_checked(read(Path(path), name))], [Path(path)]
    while base := chain[0].get("base_config"):
        with at(chain[0].places["base_config"]):
            paths.append(paths[-1].parent / os.path.expanduser(base))  # noqa: PTH111
            if "\0" in base or not os.path.isfile(paths[-1]):  # noqa: PTH113
                raise InputError(f"`base_config` is {paths[-1]}, which is not a file.")
            if any(paths[-1].samefile(path) for path in paths[:-1]):
                cycle = " -> ".join(map(str, paths))
                raise InputError(f"`base_config` makes a cycle: {cycle}. Remove one of them.")
            if len(chain) > MAX_BASES:
                raise InputError(f"There are more than {MAX_BASES} bases. Join some of them.")
        chain.insert(0, _checked(read(paths[-1], str(paths[-1]))))
    return chain


def _checked(file: Table) -> Table:
    # A newer format may have other keys. Name the version, not the first such key.
    if type(version := file.get("version")) is int and version > VERSION:
        raise InputError(
            f"{file.places['version']}: This file is of format version {version}, and this release "
            f"reads up to {VERSION}. Upgrade omni-core."
        )
    check(DeployFile, file)
    for name, place in overlays(file).places.items():
        known = {*known_backends(), *metadata.entry_points(group=GROUP).names}
        if near := near_miss(name, known, 0.7):
            raise InputError(f"{place}: Unknown platform {name!r}. Did you mean {near!r}?")
    for section in (file, *overlays(file).values()):
        seen: dict[int, str] = {}
        for entry in entries(section):
            number, place = entry["stage_id"], entry.places["stage_id"]
            if number in seen:
                raise InputError(
                    f"{place}: Duplicate stage_id {number}, first given at {seen[number]}."
                )
            seen[number] = place
    return file
