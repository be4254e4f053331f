"""Finds and reads the files that a deployment is made of: a recipe, a deploy file, their bases."""

import os
from importlib import metadata
from pathlib import Path

from omni_core.config.deploy.reader import read_yaml
from omni_core.config.deploy.schema import VERSION, DeployFile
from omni_core.config.sources import Source, SourceKind
from omni_core.config.table import Table, located
from omni_core.config.validation import near_miss
from omni_core.plugin.discovery import BACKEND_GROUP, known_backends
from omni_core.plugin.errors import InputError
from omni_core.plugin.families import installed_recipes, installed_topologies

MAX_BASES = 16
_PIPELINE_LIKENESS = 0.8
_PLATFORM_LIKENESS = 0.7

Chain = list[Table]
"""A file, after the files that it inherits from by `base_config`."""


def recipes() -> dict[str, Path]:
    """Returns the file of every installed recipe, in the order of their names."""
    return {name: recipe.path for name, recipe in sorted(installed_recipes().items())}


def names_deployment(model: str) -> bool:
    """Returns whether MODEL is a recipe or a deploy file. A folder of that name wins."""
    has_such_a_name = model in recipes() or model.lower().endswith((".yaml", ".yml"))
    return has_such_a_name and not os.path.isdir(model)  # noqa: PTH112  Path raises for a long name.


def is_known_pipeline(name: str) -> bool:
    """Returns whether a file's `pipeline` is a recipe, or a topology that some family knows."""
    return name in recipes() or name in installed_topologies()


def load(model: str | None, deploy: object) -> tuple[list[Chain], str | None]:
    """Returns the files from low precedence to high, and MODEL unless it named one of them."""
    if not isinstance(deploy, str | os.PathLike | None):
        raise InputError(f"`deploy` must be the path of a deploy file, not {deploy!r:.80}.")
    if model is None and deploy is None:
        raise InputError(
            "Give a model (a Hugging Face id or a folder), a deploy file, or a recipe: "
            f"{', '.join(recipes())}."
        )
    names = [] if deploy is None else [os.fspath(deploy)]
    if model is not None and names_deployment(model):
        names.insert(0, model)
        model = None
    chains = [_read_chain(name) for name in names]

    top = top_level(chains)
    pipeline = top.get("pipeline")
    if pipeline and pipeline not in installed_topologies():
        source = top.sources["pipeline"]
        if nearest := near_miss(pipeline, recipes(), _PIPELINE_LIKENESS):
            raise source.refusal(f"Unknown pipeline {pipeline!r}. Did you mean {nearest!r}?")
        if names[0] in recipes() and names[0] != pipeline:
            raise source.refusal(f"`pipeline` is {pipeline}, not {names[0]}. Name only one.")
        if pipeline in recipes() and pipeline not in names:
            chains.insert(0, _read_recipe(pipeline))
    return chains, model


def files_of(chains: list[Chain]) -> list[Table]:
    """Returns every file, from low precedence to high."""
    return [file for chain in chains for file in chain]


def top_level(chains: list[Chain]) -> Table:
    """Returns the files' top levels, merged."""
    top = Table()
    for file in files_of(chains):
        top = top.merged(file, deep=["connectors"])
    return top


def stage_entries(*sections: Table | None) -> list[Table]:
    """Returns the items of `stages` in some files or overlays, in order."""
    return [entry for section in sections if section for entry in section.get("stages") or []]


def overlays(file: Table) -> Table:
    """Returns a file's overlays, by the name of their platform."""
    return file.get("platforms") or Table()


def _read_recipe(name: str) -> Chain:
    return [_read_file(recipes()[name], Source(f"recipes/{name}.yaml", SourceKind.RECIPE, name))]


def _read_chain(name: str) -> Chain:
    if name in recipes() and not Path(name).is_file():
        return _read_recipe(name)
    paths = [Path(os.path.expanduser(name))]  # noqa: PTH111  Path raises for an unknown user.
    chain = [_read_file(paths[0], Source(name))]
    while chain[0].get("base_config"):
        with located(chain[0].sources["base_config"]):
            paths.append(_find_base(chain[0]["base_config"], paths))
        chain.insert(0, _read_file(paths[-1], Source(str(paths[-1]))))
    return chain


def _find_base(base_config: str, children: list[Path]) -> Path:
    """Returns the base of the last of `children`, each of which is the base of the one before."""
    path = children[-1].parent / os.path.expanduser(base_config)  # noqa: PTH111
    if "\0" in base_config or not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"`base_config` is {path}, which is not a file.")
    if any(path.samefile(child) for child in children):
        cycle = " -> ".join(map(str, [*children, path]))
        raise InputError(f"`base_config` makes a cycle: {cycle}. Remove one of them.")
    if len(children) > MAX_BASES:
        raise InputError(f"There are more than {MAX_BASES} bases. Join some of them.")
    return path


def _read_file(path: Path, name: Source) -> Table:
    file = read_yaml(path, name)
    # A newer format may have other keys. Name the version, not the first such key.
    version = file.get("version")
    if type(version) is int and version > VERSION:
        raise file.sources["version"].refusal(
            f"This file is of format version {version}, and this release reads up to {VERSION}. "
            "Upgrade omni-core."
        )
    DeployFile.check(file)
    _refuse_misspelled_platforms(overlays(file))
    for section in (file, *overlays(file).values()):
        _refuse_duplicate_ids(stage_entries(section))
    return file


def _refuse_misspelled_platforms(by_platform: Table) -> None:
    """An overlay may be for a platform that omni has no backend for, so only near misses count."""
    if not by_platform:
        return
    known = {*known_backends(), *metadata.entry_points(group=BACKEND_GROUP).names}
    for name, source in by_platform.sources.items():
        if nearest := near_miss(name, known, _PLATFORM_LIKENESS):
            raise source.refusal(f"Unknown platform {name!r}. Did you mean {nearest!r}?")


def _refuse_duplicate_ids(entries: list[Table]) -> None:
    seen: dict[int, Source] = {}
    for entry in entries:
        stage_id, source = entry["stage_id"], entry.sources["stage_id"]
        if stage_id in seen:
            raise source.refusal(f"Duplicate stage_id {stage_id}, first given at {seen[stage_id]}.")
        seen[stage_id] = source
