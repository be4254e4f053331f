"""Finds what would stop a deployment from starting, without loading any weights.

`omni plan` lists these obstacles, and a pipeline refuses the first before it starts a stage. Most
checks belong to the stages' classes. Those import torch, so they are loaded only where needed.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from omni_core.checkpoints.errors import HubError
from omni_core.config.deploy.interfaces import Interface, mismatches
from omni_core.config.deploy.resolved import Deployment, StageConfig
from omni_core.config.sources import SourceKind
from omni_core.plugin.errors import InputError, OmniError
from omni_core.runtime.stage_providers import (
    SIGHT_PROVIDER,
    StageProvider,
    possible_providers,
    provider_of,
)

if TYPE_CHECKING:
    from omni_core.api import Stage

_OPTIONS = "default_sampling_params"
_MOONCAKE = "MooncakeTransferEngineConnector"
INTERFACES_BY_KIND = {
    "transcribe": Interface(takes=("Audio",), makes=("Text",)),
    "text": Interface(takes=("Text",), makes=("Text",)),
    "embed": Interface(takes=("Text",), makes=("Embedding",)),
    "speech": Interface(takes=("Text",), makes=("Audio",)),
    "diffusion": Interface(takes=("Text", "Picture", "Video", "Audio")),
}
"""What omni's own stages take and make, for checks that do not import torch."""


def start_obstacles(deployment: Deployment) -> Iterator[str]:
    """Yields what is wrong with the stages' settings and edges, on any machine."""
    interfaces = {stage.stage_id: Interface() for stage in deployment.stages}
    for stage in deployment.stages:
        try:
            _check_connectors(stage)
            if stage.kind and stage.model:
                interfaces[stage.stage_id] = _examine(stage, deployment.stages)
        except HubError:
            continue  # Nothing can be known, and the stage's own start will say why.
        except InputError as error:
            yield str(error)
    yield from mismatches(deployment.stages, interfaces)


def local_obstacles(stage: StageConfig) -> Iterator[str]:
    """Yields what a stage would refuse as it opens on this machine, which has its hardware."""
    try:
        if stage.settings.attention and stage.values.get("engine") != "vllm" and not stage.on_ray:
            from omni_core.kernels.platforms import open_platform

            open_platform(stage.platform).named("attention", stage.settings.attention)
        if stage.kind and stage.model and may_read_model(stage):
            check_model(stage)
    except HubError:
        return
    except OmniError as error:
        yield f"{stage.title}: {error}"


def check_model(stage: StageConfig) -> None:
    """Refuses a model that this machine would refuse to load. It downloads no weights.

    Raises:
        HubError: The hub is down, and the cache does not tell.
    """
    from omni_core.runtime.stage_loading import spec_of

    if stage_class := _stage_class(provider_of(stage)):
        stage_class.check_model(spec_of(stage))


def may_read_model(stage: StageConfig) -> bool:
    """Returns whether this process should read the files of a stage's model.

    On Ray, or with hub variables of its own, only the stage's worker may have the model or the
    token. A recipe's model is known to be right, and a loaded pipeline has no files.
    """
    if stage.loaded_pipeline is not None:
        return False
    has_own_hub = any(name.startswith("HF_") for name in stage.env)
    return not (stage.on_ray or has_own_hub or _is_from_recipe(stage, "model"))


def interface_of(
    takes: Sequence[type],
    makes: type | None,
    options: Collection[str] | None,
    reads_own_defaults: bool,
) -> Interface:
    """Restates a stage's declarations with the kinds of chunk as names."""
    return Interface(
        takes=[_chunk_name(chunk_type) for chunk_type in takes],
        makes=None if makes is None else [_chunk_name(chunk_type) for chunk_type in makes.__mro__],
        gives_hidden_states="modalities" in (options or ()),
        options=None if reads_own_defaults else options,
    )


def _chunk_name(chunk_type: type) -> str:
    # Another package's kind of chunk may have the name of one of ours.
    if chunk_type.__module__.startswith("omni_core."):
        return chunk_type.__name__
    return f"{chunk_type.__module__}.{chunk_type.__name__}"


def _check_connectors(stage: StageConfig) -> None:
    for connector in stage.inputs.values():
        if connector.name == _MOONCAKE:
            from omni_core.runtime.connectors.mooncake import checked_extra

            checked_extra(connector.extra)


def _examine(stage: StageConfig, stages: Sequence[StageConfig]) -> Interface:
    """Checks a stage's settings, and returns as much of its interface as can be known."""
    has_readers = any(stage.stage_id in other.inputs for other in stages)
    has_user_defaults = bool(stage.values[_OPTIONS]) and not _is_from_recipe(stage, _OPTIONS)
    # A lone stage of a recipe is not worth importing torch for. A diffusion stage's plan imports
    # it anyway, and the user may have asked for one part of its model without the others.
    is_lone_recipe_stage = len(stages) == 1 and _is_from_recipe(stage, "model")
    if is_lone_recipe_stage and not has_user_defaults and stage.kind != "diffusion":
        return Interface()

    providers = providers_to_check(stage)
    is_built_in = providers[0].family is None and providers[0].package == "omni-core"
    # Only the class knows a stage's options, what a diffusion stage's model makes, and whether that
    # takes the sound or the video that an earlier stage may make.
    sources = {other.kind for other in stages if other.stage_id in stage.inputs}
    may_get_media = stage.kind == "diffusion" and not sources <= {"text", "transcribe"}
    needs_model = has_readers or may_get_media
    needs_class = has_user_defaults or (stage.kind == "diffusion" and needs_model)
    if is_built_in and not needs_class and providers[0] != SIGHT_PROVIDER:
        return INTERFACES_BY_KIND[stage.kind or ""]

    # The model may turn out to be any provider's, so it is refused only if they all refuse it.
    interfaces, refusals = [], []
    for provider in providers:
        try:
            interfaces.append(_ask_class(provider, stage, may_read_model(stage) and needs_model))
        except InputError as error:
            refusals.append(error)
    if not interfaces:
        raise refusals[-1]
    return _widest(interfaces)


def providers_to_check(stage: StageConfig) -> Sequence[StageProvider]:
    """Returns the providers that may run a stage, as far as this process can tell."""
    try:
        providers = possible_providers(stage, may_read_model(stage))
    except HubError:
        providers = possible_providers(stage, may_read_model=False)
    if len(providers) > 1 and _is_from_recipe(stage, "model"):
        # A recipe's model is not read. It belongs to the recipe's family, or else to none.
        recipe_name = stage.source_of("model").recipe
        for provider in providers:
            recipes = provider.family.record.recipes if provider.family else ()
            if any(recipe.name == recipe_name for recipe in recipes):
                return [provider]
        return providers[-1:]
    return providers


def _ask_class(provider: StageProvider, stage: StageConfig, read_model: bool) -> Interface:
    """Has a provider's class check the settings, and returns the interface that it declares."""
    from omni_core.runtime.stage_loading import spec_of

    stage_class = _stage_class(provider)
    if stage_class is None:
        return Interface()
    spec = spec_of(stage)
    stage_class.check_settings(spec)
    takes, makes = stage_class.expected_edges(spec, read_model)
    return interface_of(takes, makes, stage_class.options, stage_class.reads_own_defaults)


def _stage_class(provider: StageProvider) -> "type[Stage] | None":
    """Returns the class that can check a stage before it starts, if there is one.

    Other packages' stages are imported only where they run, since they may need a device or a
    library that this machine lacks. A family promises that its classes need neither.
    """
    from omni_core.api import Stage

    if provider.family is None and provider.package != "omni-core":
        return None
    try:
        factory = provider.load()
    except OmniError:
        return None  # The stage's own start will say why.
    return factory if isinstance(factory, type) and issubclass(factory, Stage) else None


def _widest(interfaces: Sequence[Interface]) -> Interface:
    """Returns an interface that allows whatever any of these allows."""

    def union(choices: list[Collection[str] | None]) -> list[str] | None:
        if None in choices:
            return None
        return list(dict.fromkeys(chain.from_iterable(names or () for names in choices)))

    return Interface(
        takes=union([interface.takes for interface in interfaces]),
        makes=union([interface.makes for interface in interfaces]),
        gives_hidden_states=any(interface.gives_hidden_states for interface in interfaces),
        options=union([interface.options for interface in interfaces]),
    )


def _is_from_recipe(stage: StageConfig, key: str) -> bool:
    return stage.source_of(key).kind is SourceKind.RECIPE
