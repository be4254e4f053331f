"""Decides whose code runs a stage: its model's family, its backend, or an `omni.stages` plugin.

That is also the order of precedence. omni's own stages are `omni.stages` plugins like any other.
Nothing here imports torch until a provider's `load` is called.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from omni_core.checkpoints.errors import HubError, MissingFileError, NoAccessError
from omni_core.config.defaults import STAGE_GROUP
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.keys import core_keys_of, family_key_models
from omni_core.config.sources import SourceKind
from omni_core.plugin import Host
from omni_core.plugin.discovery import discover
from omni_core.plugin.errors import unknown
from omni_core.plugin.families import (
    InstalledFamily,
    installed_families,
    load_reference,
    package_of,
)
from omni_core.runtime.recognition import family_of, is_piper_model, reads_pictures


@dataclass(frozen=True, kw_only=True)
class StageProvider:
    """A StageProvider is the code that makes one kind of stage."""

    name: str
    """Its name in a message, such as "the family 'sketch'"."""
    package: str
    reference: str
    """Where its factory is, as "module:name"."""
    family: InstalledFamily | None = None

    def load(self) -> Any:
        """Imports the factory, which is called with a `StageSetup`."""
        return load_reference(self.reference, self.name[0].upper() + self.name[1:], self.package)

    def describe(self) -> str:
        """Returns the words with which `omni plan` and `explain` show it."""
        return f"{self.reference.rpartition(':')[2]}, from {self.name} of {self.package}"


SIGHT_PROVIDER = StageProvider(
    name="the stage 'text'",
    package="omni-core",
    reference="omni_core.stages.sight.stage:SightStage",
)
"""omni's own text stage for a model that also reads pictures."""


def provider_of(stage: StageConfig) -> StageProvider:
    """Returns the provider that runs a stage. It may read the model's configuration files."""
    # If the model does not say what it is, the most general loader says what is wrong with it.
    return possible_providers(stage, may_read_model=True)[-1]


def possible_providers(stage: StageConfig, may_read_model: bool) -> Sequence[StageProvider]:
    """Returns the providers that may run a stage, with the most general one last.

    There are several only where the model is not read, or does not say what it is.

    Raises:
        InputError: The stage is given a key that only another family reads.
    """
    kind = stage.kind or ""
    families = [family for family in installed_families() if kind in family.record.stages]
    general = _backend_provider(stage.platform, kind) or plugin_provider(kind)
    if stage.loaded_pipeline is not None:  # Any other stage would load a model by its name.
        _refuse_keys_of_others(stage, None)
        families, general = [], plugin_provider(kind)
    if general is None and not families:
        raise unknown(f"entry in {STAGE_GROUP}:", kind, _stage_plugins().names)

    def provider_for(family: InstalledFamily) -> StageProvider:
        return StageProvider(
            name=f"the family {family.record.name!r}",
            package=family.package,
            reference=family.record.stages[kind],
            family=family,
        )

    if general is None and len(families) == 1:  # The model's files could change nothing.
        return [provider_for(families[0])]

    # A stage that sets a family's own key is probably meant for a model of that family.
    named_by_keys = [family for family in families if _keys_given(stage, family)]
    if families and (may_read_model or is_piper_model(stage)):
        try:
            recognized = family_of(stage, families)
            if recognized is None and general == plugin_provider(kind):
                general = stock_provider(stage)
        except MissingFileError:
            pass
        except (HubError, NoAccessError):
            # That family's stage may have more to say than the hub, such as a missing package.
            if not named_by_keys:
                raise
        else:
            provider = general if recognized is None else provider_for(recognized)
            if provider is not None:
                _refuse_keys_of_others(stage, recognized)
                return [provider]

    if named_by_keys:
        return [provider_for(named_by_keys[0])]
    providers = [provider_for(family) for family in families]
    return providers if general is None else [*providers, general]


def stock_provider(stage: StageConfig) -> StageProvider | None:
    """Returns the provider of a stage that no family or backend runs. It may read the model."""
    return SIGHT_PROVIDER if reads_pictures(stage) else plugin_provider(stage.kind or "")


def plugin_provider(kind: str) -> StageProvider | None:
    """Returns the `omni.stages` entry point for a kind. omni's own wins over another package's."""
    providers = [
        StageProvider(name=f"the stage {kind!r}", package=package_of(entry), reference=entry.value)
        for entry in _stage_plugins().select(name=kind)
    ]
    return min(providers, key=lambda provider: provider.package != "omni-core", default=None)


def _stage_plugins() -> metadata.EntryPoints:
    return metadata.entry_points(group=STAGE_GROUP)


def _backend_provider(platform: str, kind: str) -> StageProvider | None:
    for candidate in discover(Host()):
        record = candidate.record
        if record is not None and record.name == platform and kind in record.stages:
            return StageProvider(
                name=f"the backend {record.name!r}",
                package=candidate.package,
                reference=record.stages[kind],
            )
    return None


def _keys_of(stage: StageConfig, family: InstalledFamily | None) -> dict[str, Any]:
    """Returns the keys that a family adds to the stage's kind, with their defaults."""
    for declared in family_key_models(stage.kind or ""):
        if declared.family is family:
            return declared.defaults()
    return {}


def _keys_given(stage: StageConfig, family: InstalledFamily) -> list[str]:
    """Returns those of a family's own keys that the stage sets to other than their default."""
    keys = []
    for key, default in _keys_of(stage, family).items():
        is_set = stage.values.get(key) not in (None, default)
        # The value may also be the default of another family that has a key of this name.
        is_implied = stage.source_of(key).kind in (SourceKind.IMPLIED, SourceKind.PLATFORM)
        if is_set and not is_implied and key not in core_keys_of(stage.kind):
            keys.append(key)
    return keys


def _refuse_keys_of_others(stage: StageConfig, models_family: InstalledFamily | None) -> None:
    """Refuses a key that some family reads, but not the one that the model belongs to."""
    keys_read = _keys_of(stage, models_family)
    for family in installed_families():
        for key in _keys_given(stage, family):
            if key not in keys_read:
                problem = f"`{key}` is only for {family.record.title}. Remove it."
                raise stage.source_of(key).refusal(problem)
