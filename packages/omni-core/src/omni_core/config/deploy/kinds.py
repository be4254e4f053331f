"""Gives each stage its model and its kind, and a model of several parts a stage for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from omni_core.config.defaults import known_kinds
from omni_core.config.deploy import documents
from omni_core.config.keys import KINDS
from omni_core.config.layers import PIPELINE_PARTS
from omni_core.config.sources import ARGUMENT, Source, implied
from omni_core.config.table import Table, with_source
from omni_core.plugin.errors import InputError, unknown
from omni_core.plugin.families import installed_topologies

KindsOf = Callable[[str, str | None], Sequence[str]]
"""A function from a model and its revision to the kinds of its stages."""

_MODELS_FILES = implied("the model's files")


def implied_stages(
    chains: list[documents.Chain], model: str | None, arguments: list[Table], kinds_of: KindsOf
) -> list[documents.Chain]:
    """Returns the stages that `pipeline` or the model implies, as a file to go below the others.

    The list is empty if they imply none.

    Args:
        arguments: The arguments for all stages, and then each stage's overrides.
    """
    top = documents.top_level(chains)
    pipeline = top.get("pipeline")
    if pipeline in installed_topologies():
        return [_file_of_stages(installed_topologies()[pipeline], top.sources["pipeline"])]

    entries = [*documents.stage_entries(*documents.files_of(chains)), *arguments]
    states_topology = any(entry.get("kind") or entry.get("model") for entry in entries)
    if pipeline or model is None or states_topology:
        return []
    revisions = [entry["revision"] for entry in entries if entry.get("revision")]
    kinds = kinds_of(model, revisions[-1] if revisions else None)
    stages = [{"kind": kind} for kind in kinds]
    return [_file_of_stages(stages, _MODELS_FILES)] if len(stages) > 1 else []


def _file_of_stages(stages: Sequence[Mapping[str, Any]], source: Source) -> documents.Chain:
    entries = [{"stage_id": stage_id, **keys} for stage_id, keys in enumerate(stages)]
    return [with_source({"stages": entries}, source)]


def identify(
    stages: Mapping[int, Table], model: str | None, kinds_of: KindsOf | None
) -> dict[int, Table]:
    """Returns each stage's `model` and `kind`, as far as they can be known.

    Args:
        stages: By id, the values that won among each stage's layers.
        kinds_of: None if a stage must not take its kind from its model.
    """
    identities = {stage_id: keys.only(["model", "kind"]) for stage_id, keys in stages.items()}
    if model is not None:
        _give_model(list(identities.values()), model)
    for identity in identities.values():
        kind = identity.get("kind")
        if kind is not None and kind not in KINDS and kind not in known_kinds():
            raise identity.sources["kind"].refusal(unknown("kind", kind, known_kinds()))

    earlier_models: list[str | None] = []
    for stage_id, identity in identities.items():
        if kinds_of is not None and "model" in identity and "kind" not in identity:
            # Stages that share a model of several parts take its kinds in order.
            kinds = kinds_of(identity["model"], stages[stage_id].get("revision"))
            if len(stages) == 1 and _is_denoiser_gguf(identity["model"], stages[stage_id]):
                kinds = ("diffusion",)
            position = earlier_models.count(identity["model"]) % len(kinds)
            identity.put("kind", kinds[position], _MODELS_FILES)
        earlier_models.append(identity.get("model"))
    return identities


def _is_denoiser_gguf(model: str, keys: Table) -> bool:
    """A missing or damaged GGUF file would count as a language model, and its settings as wrong."""
    return model.lower().endswith(".gguf") and any(keys.get(name) for name in PIPELINE_PARTS)


def _give_model(identities: list[Table], model: str) -> None:
    """MODEL goes to each stage that has none, or to every stage if they all name the same one."""
    all_name_one = len({identity.get("model") for identity in identities}) == 1
    takers = [identity for identity in identities if all_name_one or "model" not in identity]
    if not takers:
        raise InputError(
            f"Every stage has a model of its own, so none takes {model!r}. Leave it out, or "
            """say which: --stage-overrides '{"1": {"model": "..."}}'."""
        )
    for identity in takers:
        identity.put("model", model, ARGUMENT)
