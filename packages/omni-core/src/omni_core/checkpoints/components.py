"""Finds the class and the files of each component of a diffusers pipeline, and checks them."""

import importlib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.errors import PICKLE_REMEDY, MissingFileError
from omni_core.checkpoints.repository import Repository, join
from omni_core.checkpoints.skeleton import is_transformers_class
from omni_core.checkpoints.weights import (
    DIFFUSERS,
    TRANSFORMERS,
    WeightFiles,
    available_weights,
    choose_weights,
)
from omni_core.config.settings import Settings

_LIBRARIES = ("diffusers", "transformers")
_OTHER_FRAMEWORKS = (".msgpack", ".h5")


@dataclass(frozen=True)
class Component:
    """A Component is one entry of model_index.json, such as a VAE or a tokenizer."""

    repository: Repository
    name: str
    library: str
    class_name: str

    @property
    def subfolder(self) -> str:
        """Its folder in the repository, or "" if the checkpoint keeps it beside the index."""
        return self.name if self.repository.has_folder(self.name) else ""

    @property
    def is_foreign(self) -> bool:
        """Whether loading it would import a module that the index chose."""
        from diffusers import pipelines

        is_known = self.library in _LIBRARIES or hasattr(pipelines, self.library)
        return not (is_known or self._is_deprecated())

    @property
    def model_class(self) -> Any:
        """Its class if omni loads it, or None if the pipeline does, as for a scheduler."""
        named_class = self._named_class()
        # Containers, such as MultiControlNetModel, have loaders of their own.
        loader = getattr(getattr(named_class, "from_pretrained", None), "__qualname__", "")
        return named_class if loader.startswith(("ModelMixin.", "PreTrainedModel.")) else None

    def check_class(self) -> None:
        """Refuses a model that has no configuration, or whose class its library lacks."""
        repository = self.repository
        if self._is_deprecated():
            raise InputError(
                f"Could not load {repository.name!r}: diffusers has deprecated {self.class_name}, "
                "and no longer loads it from a pipeline's folder. Build the pipeline from its "
                "parts in Python, and give that to Omni."
            )
        if self.model_class:
            if not self.subfolder and not repository.has("config.json"):
                raise MissingFileError(
                    f"{repository.name} lacks its folder {self.name!r}. Download or copy it again."
                )
            repository.read_json(join(self.subfolder, "config.json"))  # It must be readable.
        elif self.library in _LIBRARIES and self._has_weights() and not self._named_class():
            raise unknown_class(repository.name, self.library, self.class_name)

    def check_vocabulary(self) -> None:
        """Refuses a tokenizer, or a processor that has one, whose vocabulary is missing."""
        is_processor = self.class_name.endswith("Processor")
        if "Tokenizer" in self.class_name and not (self.model_class or self._has_weights()):
            check_vocabulary(self.repository, self.subfolder, self.class_name)
        elif is_processor and self.repository.has(f"{self.name}/tokenizer_config.json"):
            check_vocabulary(self.repository, self.name)

    def weights(self, settings: Settings) -> WeightFiles | None:
        """Returns the weight files that it will load, or None if it has none."""
        if model_class := self.model_class:
            stems = TRANSFORMERS if is_transformers_class(model_class) else DIFFUSERS
            return choose_weights(self.repository, self.subfolder, settings, stems)
        if self._has_weights():
            return choose_weights(self.repository, self.subfolder, settings)
        return None

    def other_files(self, settings: Settings) -> list[str]:
        """Returns the files to download for a component whose weights omni does not choose."""
        names = self.repository.files(self.name, recursive=True)
        unwanted = [*_OTHER_FRAMEWORKS]
        if not settings.trust_remote_code:
            unwanted.append(".py")
        pickles = [name for name in names if name.endswith(".bin")]
        if any(name.endswith(".safetensors") for name in names):
            unwanted.append(".bin")
        elif pickles and not settings.allow_pickle:
            raise MissingFileError(
                f"{self.repository.describe(pickles[0])} is a pickle, with no safetensors beside "
                f"it. {PICKLE_REMEDY}"
            )
        return [name for name in names if not name.endswith(tuple(unwanted))]

    def _is_deprecated(self) -> bool:
        """Returns whether diffusers has moved its module to where no index can name it."""
        from diffusers import pipelines

        if hasattr(pipelines, self.library) or not self.library.isidentifier():
            return False
        return find_spec(f"diffusers.pipelines.deprecated.{self.library}") is not None

    def _has_weights(self) -> bool:
        return bool(self.subfolder and available_weights(self.repository, self.subfolder))

    def _named_class(self) -> Any:
        from diffusers import pipelines

        if self.library in _LIBRARIES:
            return getattr(importlib.import_module(self.library), self.class_name, None)
        return getattr(getattr(pipelines, self.library, None), self.class_name, None)


def components_of(
    repository: Repository, index: Mapping[str, Any], pipeline_class: Any
) -> list[Component]:
    """Returns the components that the index lists and the pipeline takes."""
    # An index may also list parts that only other libraries use.
    accepted = inspect.signature(pipeline_class).parameters if pipeline_class else index
    components = []
    for name, entry in index.items():
        is_pair = isinstance(entry, list) and len(entry) == 2
        is_library_and_class = is_pair and isinstance(entry[0], str)
        if is_library_and_class and name in accepted and not name.startswith("_"):
            components.append(Component(repository, name, str(entry[0]), str(entry[1])))
    return components


def has_only_configs(repository: Repository, subfolders: Iterable[str]) -> bool:
    """Returns whether it is a folder of configurations without weights, as planning may use."""
    if repository.listing is not None:
        return False
    names = (name for subfolder in subfolders for name in repository.files(subfolder))
    return not any(name.endswith((".safetensors", ".bin")) for name in names)


def unknown_class(model: str, library: str, name: str) -> InputError:
    """Returns the error for a model that names a class which its library lacks."""
    return InputError(
        f"Could not load {model!r}: the installed {library} has no {name}. Upgrade {library}, or "
        "choose another model."
    )
