"""The components of a diffusers pipeline: their classes, their checks and their files."""

import importlib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.errors import PICKLE_REMEDY, MissingFileError
from omni_core.checkpoints.repository import Repository, join
from omni_core.checkpoints.skeleton import is_transformers_class
from omni_core.checkpoints.weights import (
    DIFFUSERS,
    TRANSFORMERS,
    Weights,
    available_weights,
    choose_weights,
)
from omni_core.config.settings import Settings

_LIBRARIES = ("diffusers", "transformers")
_OTHER_FRAMEWORKS = (".msgpack", ".h5")


@dataclass(frozen=True)
class Component:
    """One entry of model_index.json."""

    repository: Repository
    name: str
    library: str
    class_name: str

    @property
    def home(self) -> str:
        """Its folder. Some checkpoints keep their one model beside the index."""
        return self.name if self.repository.has_folder(self.name) else ""

    @property
    def is_foreign(self) -> bool:
        """Whether loading it would import a module that the index chose."""
        from diffusers import pipelines

        return self.library not in _LIBRARIES and not hasattr(pipelines, self.library)

    @property
    def model_class(self) -> Any:
        """None for what the pipeline loads by itself, such as a scheduler or a tokenizer."""
        kind = self._stated_class()
        # Containers, such as MultiControlNetModel, have loaders of their own.
        loader = getattr(getattr(kind, "from_pretrained", None), "__qualname__", "")
        return kind if loader.startswith(("ModelMixin.", "PreTrainedModel.")) else None

    def check_class(self) -> None:
        """Refuses a model that has no configuration, or whose class its library lacks."""
        repository = self.repository
        if self.model_class:
            if not self.home and not repository.has("config.json"):
                raise MissingFileError(
                    f"{repository.name} lacks its folder {self.name!r}. Download or copy it again."
                )
            repository.read_json(join(self.home, "config.json"))
        elif self.library in _LIBRARIES and self._has_weights() and not self._stated_class():
            raise unknown_class(repository.name, self.library, self.class_name)

    def check_vocabulary(self) -> None:
        if "Tokenizer" in self.class_name and not (self.model_class or self._has_weights()):
            check_vocabulary(self.repository, self.home, self.class_name)
        elif self.class_name.endswith("Processor") and self.repository.has(
            f"{self.name}/tokenizer_config.json"
        ):
            check_vocabulary(self.repository, self.name)

    def weights(self, settings: Settings) -> Weights | None:
        if kind := self.model_class:
            stems = TRANSFORMERS if is_transformers_class(kind) else DIFFUSERS
            return choose_weights(self.repository, self.home, settings, stems)
        if self._has_weights():
            return choose_weights(self.repository, self.home, settings)
        return None

    def other_files(self, settings: Settings) -> list[str]:
        """All that it may read, if it loads itself from files whose names we do not know."""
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

    def _has_weights(self) -> bool:
        return bool(self.home and available_weights(self.repository, self.home))

    def _stated_class(self) -> Any:
        from diffusers import pipelines

        if self.library in _LIBRARIES:
            return getattr(importlib.import_module(self.library), self.class_name, None)
        return getattr(getattr(pipelines, self.library, None), self.class_name, None)


def components_of(
    repository: Repository, index: Mapping[str, Any], pipeline_class: Any
) -> list[Component]:
    # An index may also list parts for other libraries, such as Cosmos3's vision encoder.
    taken = inspect.signature(pipeline_class).parameters if pipeline_class else index
    return [
        Component(repository, name, str(entry[0]), str(entry[1]))
        for name, entry in index.items()
        if name in taken and not name.startswith("_")
        if isinstance(entry, list) and len(entry) == 2 and entry[0]
    ]


def is_outline(repository: Repository, homes: Iterable[str]) -> bool:
    """Whether it is a folder of configurations with no weights, which is enough for planning."""
    if repository.listing is not None:
        return False
    names = (name for home in homes for name in repository.files(home))
    return not any(name.endswith((".safetensors", ".bin")) for name in names)


def unknown_class(model: str, library: str, name: str) -> InputError:
    return InputError(
        f"Could not load {model!r}: the installed {library} has no {name}. Upgrade {library}, or "
        "choose another model."
    )
