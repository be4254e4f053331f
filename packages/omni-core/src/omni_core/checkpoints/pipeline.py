"""Reads a diffusers checkpoint, and loads it or says what is wrong."""

import importlib
import inspect
import json
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from omni_core.api import InputError, OmniError
from omni_core.checkpoints.hub import (
    CODE_REMEDY,
    INDEX,
    PICKLE_REMEDY,
    download,
    fetch_config,
    locate,
)
from omni_core.checkpoints.skeleton import Stored
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize

_RENAMED = {"Cosmos3OmniDiffusersPipeline": "Cosmos3OmniPipeline"}
"""Published checkpoints name these classes, which no release of diffusers has."""


def pipeline_class(index: Mapping[str, Any]) -> Any:
    """None unless it is one of diffusers' own."""
    import diffusers

    name = str(index.get("_class_name"))
    kind = getattr(diffusers, _RENAMED.get(name, name), None)
    is_pipeline = isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)
    return kind if is_pipeline else None


def check_extras(index: Mapping[str, Any]) -> None:
    """Before the weights are downloaded. diffusers would find out after loading them."""
    name = str(index.get("_class_name"))
    guarded = name.startswith("Cosmos") and index.get("enable_safety_checker", True)
    guarded = guarded and index.get("safety_checker") in (None, [None, None])
    for is_needed, module, extra in (
        (guarded, "cosmos_guardrail", "cosmos"),
        (name.startswith("QwenImageEdit"), "torchvision", "vision"),
    ):
        if is_needed and not find_spec(module):
            raise InputError(f"{name} needs {module}. Install `omni-core[{extra}]`.")


class Checkpoint:
    """Opening one reads its configurations and headers, and no weight."""

    def __init__(self, model: str, settings: Settings, weights: bool = True) -> None:
        self.name, self._settings = model, settings
        self.folder = folder = locate(model)
        self.index = index = _read_index(folder)
        self.pipeline_class: Any = pipeline_class(index)
        if weights:
            check_extras(index)
            if folder != Path(model).expanduser():
                self.folder = folder = download(model, settings, self.pipeline_class)
                self.index = index = _read_index(folder)
        libraries = {
            name: entry
            for name, entry in index.items()
            if not name.startswith("_") and isinstance(entry, list) and len(entry) == 2 and entry[0]
        }
        if not settings.trust_remote_code:
            _refuse_foreign_code(model, index, libraries)
        self.models: dict[str, Stored] = {}
        self.others: list[Path] = []
        """The weight files of components that load themselves."""
        # An index may also list parts for other libraries, such as Cosmos3's vision encoder.
        taken = inspect.signature(self.pipeline_class).parameters if self.pipeline_class else index
        for name, entry in libraries.items():
            if name not in taken:
                continue
            kind = _model_class(*entry)
            if kind and not weights and folder != Path(model).expanduser():
                fetch_config(model, name)
            home = folder / name if (folder / name).is_dir() else folder
            if home == folder and kind and not (folder / "config.json").exists():
                raise InputError(f"{folder} lacks its folder {name!r}. Download or copy it again.")
            files = check_weights(home, settings)
            if kind:
                self.models[name] = Stored(kind, home, files)
            elif home != folder:
                self.others += files
        self.dtype = _dtype(self.pipeline_class, settings)

    @cached_property
    def skeletons(self) -> dict[str, nn.Module]:
        built = {name: stored.skeleton(self.dtype) for name, stored in self.models.items()}
        return {name: model for name, model in built.items() if model is not None}

    def load(self, defer_casts: bool = False) -> Any:
        """With `defer_casts`, weights stay in their files until a strategy places them."""
        from diffusers import DiffusionPipeline

        options = {
            "torch_dtype": self.dtype,
            "use_safetensors": None if self._settings.allow_pickle else True,
        }
        skeletons = self.skeletons if defer_casts else {}
        try:
            models = {
                name: load_model(stored, skeletons.get(name), options)
                for name, stored in self.models.items()
            }
            trusted = self._settings.trust_remote_code
            # The base class would load optional components again, such as Wan's transformer.
            return (self.pipeline_class or DiffusionPipeline).from_pretrained(
                str(self.folder), trust_remote_code=trusted, **options, **models
            )
        except (OmniError, MemoryError):
            raise
        except Exception as error:
            remedy = "Check that it is complete, and made for the installed diffusers"
            if "torchvision" in str(error).lower():
                remedy = "Install `omni-core[vision]`"
            raise InputError(
                f"Could not load {self.name!r} ({summarize(error)}). {remedy}."
            ) from error


def _dtype(kind: Any, settings: Settings) -> torch.dtype:
    """Some pipelines hand their last tensor straight to numpy, which has no bfloat16."""
    source = inspect.getsource(kind.__call__) if kind and settings.dtype == "bfloat16" else ""
    if ".numpy()" not in source or ".float()" in source:
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if settings.was_given("dtype"):
        raise InputError(f"{kind.__name__} cannot run in bfloat16. Choose float32 or float16.")
    return torch.float32


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    if not path.is_file():
        raise InputError(f"{folder} has no {INDEX}. Give the folder of a whole diffusers pipeline.")
    try:
        index = json.loads(path.read_bytes())
        if isinstance(index, dict) and "_class_name" in index:
            return index
        problem = "it names no pipeline class"
    except (OSError, ValueError, RecursionError) as error:
        problem = summarize(error)
    raise InputError(f"{path} is damaged ({problem}). Download or copy it again.")


def _refuse_foreign_code(model: str, index: dict[str, Any], libraries: dict[str, Any]) -> None:
    # diffusers imports whichever module the index names.
    from diffusers import pipelines

    foreign = [
        str(library)
        for library, _ in libraries.values()
        if library not in ("diffusers", "transformers") and not hasattr(pipelines, str(library))
    ]
    if not isinstance(index["_class_name"], str):
        foreign.append(str(index["_class_name"]))
    if foreign:
        raise InputError(f"{model!r} runs code of its own ({', '.join(foreign)}). {CODE_REMEDY}")


def check_weights(home: Path, settings: Settings) -> list[Path]:
    """Returns the files to load: the plain ones, or else those of one variant, such as "fp16"."""
    stems = ("diffusion_pytorch_model", "model")
    files = sorted(file for stem in stems for file in home.glob(f"{stem}*.safetensors"))
    if not files and not settings.allow_pickle and (pickled := next(home.glob("*.bin"), None)):
        raise InputError(f"{pickled} is a pickle, with no safetensors beside it. {PICKLE_REMEDY}")
    files = [file for file in files if _variant(file) == min(map(_variant, files))]
    for file in files:
        try:
            with safe_open(file, "pt"):
                pass
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{file} is truncated or damaged ({error}). Delete {file.resolve()}, and download "
                "or copy it again."
            ) from error
    return files


def _variant(file: Path) -> str:
    return file.stem.partition(".")[2].partition("-")[0]


def _model_class(library: str, name: str) -> Any:
    from diffusers import pipelines

    if library in ("diffusers", "transformers"):
        kind = getattr(importlib.import_module(library), name, None)
    else:
        kind = getattr(getattr(pipelines, str(library), None), name, None)
    # Containers, such as MultiControlNetModel, have loaders of their own.
    loader = getattr(getattr(kind, "from_pretrained", None), "__qualname__", "")
    return kind if loader.startswith(("ModelMixin.", "PreTrainedModel.")) else None


def load_model(stored: Stored, skeleton: nn.Module | None, options: Mapping[str, Any]) -> Any:
    """The pipeline's own loader would fill missing tensors with noise, and only warn."""
    kind, home = stored.kind, stored.home
    variant = next(map(_variant, stored.files), None) or None
    options = dict(options, variant=variant, output_loading_info=True)
    defers = (
        skeleton is not None
        and stored.dtype != options["torch_dtype"]
        and stored.can_defer_casts(skeleton)
    )
    if defers:
        options["torch_dtype"] = stored.dtype
    if stored.is_transformers:
        options["dtype"] = options.pop("torch_dtype")
    model, report = kind.from_pretrained(str(home), **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The weights in {home} lack {len(missing)} of {kind.__name__}'s tensors, such as "
            f"{missing[0]}. Check that they belong with its config.json, or download them again."
        )
    if defers:
        stored.defer_casts(model, skeleton)
    return model
