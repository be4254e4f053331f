"""Opens one model of a pipeline by itself, for a stage that needs no more than that."""

from dataclasses import replace

from omni_core.checkpoints.components import (
    Component,
    components_of,
    has_only_configs,
)
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pipeline import pipeline_class, read_index, stored_component
from omni_core.checkpoints.quantized_component import (
    files_by_component,
    given_file,
)
from omni_core.checkpoints.repository import Repository, join
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.config.settings import Settings
from omni_core.plugin.errors import unknown


def open_component(model: str, name: str, settings: Settings) -> StoredModel:
    """Downloads one of a pipeline's models, and no other."""

    def read(repository: Repository) -> StoredModel:
        index = read_index(repository)
        components = components_of(repository, index, pipeline_class(index))
        models = {component.name: component for component in components if component.model_class}
        if name not in models:
            raise unknown(f"component of {model!r}:", name, models)
        component = models[name]
        repository.download_metadata(component.subfolder)
        component.check_class()
        if file := files_by_component(settings, models).get(name):
            return stored_component(component, None, given_file(file, download=True))
        weights = component.weights(settings)
        assert weights is not None
        weights.download()
        return stored_component(component, weights, None)

    return open_model(model, settings.revision, read)


def open_borrowed(
    model: str, name: str, class_name: str, settings: Settings, weights: bool = True
) -> StoredModel:
    """Opens a transformers model of its own repository, to serve as a pipeline's component `name`.

    The settings' revision and variant are the pipeline's, so they do not apply to it.
    """
    settings = replace(settings, revision=None, variant=None)

    def read(repository: Repository) -> StoredModel:
        component = Component(repository, name, "transformers", class_name)
        repository.download_metadata(component.subfolder)
        repository.path(join(component.subfolder, "config.json"))
        if file := settings.quantized_files.get(name):
            return stored_component(component, None, given_file(file, download=weights))
        if not weights and has_only_configs(repository, [component.subfolder]):
            return stored_component(component, None, None)
        files = component.weights(settings)
        assert files is not None
        if weights:
            files.download()
        return stored_component(component, files, None)

    return open_model(model, None, read)
