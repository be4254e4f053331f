"""Joins the models of `omni serve A B C` into one deployment, with their stages in that order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from omni_core.config.deploy.resolved import (
    ConnectorConfig,
    Deployment,
    ListedModel,
    StageConfig,
    connector_keys,
)
from omni_core.config.deploy.schema import MAX_STAGES
from omni_core.config.keys import CONNECTION_KEYS
from omni_core.config.sources import implied
from omni_core.config.table import Table
from omni_core.config.values import Frozen
from omni_core.plugin.errors import InputError

_SPEAKS_ANSWERS = implied("it speaks the answers of the chat models beside it")


class SeveralModels(tuple[Any, ...]):
    """SeveralModels stands in the place of MODEL, for models that are served side by side."""


def one_or_several(models: Sequence[Any]) -> Any:
    """Returns what stands for MODEL, given all the models that were named. It is None for none."""
    return SeveralModels(models) if len(models) > 1 else next(iter(models), None)


def check_arguments(
    models: SeveralModels,
    deploy: object,
    arguments: Mapping[str, Any],
    overrides: Sequence[tuple[object, Table]],
) -> None:
    """Refuses what has a meaning for only one model."""
    if len(models) > MAX_STAGES:
        raise InputError(f"There are {len(models)} models. Give at most {MAX_STAGES}.")
    if deploy is not None:
        raise InputError(
            "--deploy is for one MODEL. Give the deploy file as one of the models, or state all "
            "the models in it."
        )
    for key in ("revision", "kind"):
        if arguments.get(key) is not None:
            raise InputError(
                f"`{key}` describes one model, and there are several. Say which stage it is for: "
                f"""--stage-overrides '{{"0": {{"{key}": "..."}}}}'."""
            )
    for _, entry in overrides:
        for key, source in entry.only(CONNECTION_KEYS).sources.items():
            raise source.refusal(f"`{key}` cannot join several models. Write a deploy file.")


def joined(models: SeveralModels, parts: Sequence[Deployment]) -> Deployment:
    """Returns one deployment of all the models' stages, whose ids must already differ."""
    values = Table()
    for part in parts:
        for key, value in {"async_chunk": part.async_chunk, **part.values}.items():
            if key == "pipeline":
                continue  # It has been resolved to its own model's stages.
            source = part.sources[key]
            if key not in values or not values.sources[key].is_given:
                values.put(key, value, source)
            elif source.is_given and value != values[key]:
                raise source.refusal(
                    f"`{key}` is for the whole server, and {values.sources[key]} gives it another "
                    "value. Make them agree."
                )
    return replace(
        parts[0],
        stages=_with_shared_voice(parts),
        async_chunk=values["async_chunk"],
        values=Frozen(values.without(["async_chunk"])),
        sources=Frozen(values.sources),
        models=tuple(
            ListedModel(model, tuple(stage.stage_id for stage in part.stages))
            for model, part in zip(models, parts, strict=True)
        ),
    )


def _with_shared_voice(parts: Sequence[Deployment]) -> tuple[StageConfig, ...]:
    """Returns all the stages, with the first lone voice reading each lone chat model.

    A request goes through only the stages of its route, so such an edge is idle until one asks for
    a spoken answer.
    """
    stages = [stage for part in parts for stage in part.stages]
    lone_stages = [part.stages[0] for part in parts if len(part.stages) == 1]
    inputs = {stage.stage_id: ConnectorConfig() for stage in lone_stages if stage.kind == "text"}
    voice = next((stage for stage in lone_stages if stage.kind == "speech"), None)
    if voice is None or not inputs:
        return tuple(stages)
    keys = {"inputs": list(inputs), "input_connectors": connector_keys(inputs)}
    reading_voice = replace(
        voice,
        inputs=Frozen(inputs),
        values=Frozen({**voice.values, **keys}),
        sources=Frozen({**voice.sources, **dict.fromkeys(keys, _SPEAKS_ANSWERS)}),
    )
    return (*(stage for stage in stages if stage is not voice), reading_voice)
