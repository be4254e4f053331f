"""Finds a diffusers checkpoint, by folder or id, and loads it or says what is wrong."""

import importlib
import inspect
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import model_info
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open

from omni_core.api import InputError, OmniError
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize

INDEX = "model_index.json"
_PICKLE_REMEDY = (
    "Pickled weights can run code when they are loaded. If you trust them, pass --allow-pickle "
    "(allow_pickle=True)."
)
_CODE_REMEDY = "If you trust it, pass --trust-remote-code (trust_remote_code=True)."


def load_pipeline(model: str, settings: Settings) -> Any:
    folder = _locate(model, settings)
    index = _read_index(folder)
    libraries = {
        name: entry
        for name, entry in index.items()
        if not name.startswith("_") and isinstance(entry, list) and len(entry) == 2 and entry[0]
    }
    if not settings.trust_remote_code:
        _refuse_foreign_code(model, index, libraries)
    homes = {name: folder / name if (folder / name).is_dir() else folder for name in libraries}
    for name, entry in libraries.items():
        if homes[name] == folder and _model_class(*entry) and not (folder / "config.json").exists():
            raise InputError(f"{folder} lacks its folder {name!r}. Download or copy it again.")
    variants = {home: _check_weights(home, settings) for home in set(homes.values())}

    from diffusers import DiffusionPipeline

    options = {
        "torch_dtype": _dtype(index["_class_name"], settings),
        "use_safetensors": None if settings.allow_pickle else True,
    }
    try:
        models = {
            name: _load_model(kind, homes[name], variants[homes[name]], options)
            for name, entry in libraries.items()
            if (kind := _model_class(*entry))
        }
        return DiffusionPipeline.from_pretrained(
            str(folder), trust_remote_code=settings.trust_remote_code, **options, **models
        )
    except (OmniError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"Could not load {model!r} ({summarize(error)}). Check that it is complete, and made "
            "for the installed diffusers."
        ) from error


def _dtype(class_name: object, settings: Settings) -> Any:
    """Some pipelines hand their last tensor straight to numpy, which has no bfloat16."""
    import diffusers

    kind = getattr(diffusers, str(class_name), None)
    source = inspect.getsource(kind.__call__) if kind and settings.dtype == "bfloat16" else ""
    if ".numpy()" not in source or ".float()" in source:
        return getattr(torch, settings.dtype)
    if settings.was_given("dtype"):
        raise InputError(f"{class_name} cannot run in bfloat16. Choose float32 or float16.")
    return torch.float32


def _locate(model: str, settings: Settings) -> Path:
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path
    if path.is_file():
        raise InputError(f"{model!r} is a file. Give the folder that holds {INDEX}, or an id.")
    try:
        validate_repo_id(model)
    except ValueError:
        raise InputError(
            f"{model!r} is neither a folder nor a Hugging Face id such as google/ddpm-cifar10-32."
        ) from None

    from diffusers import DiffusionPipeline

    options = {
        "use_safetensors": None if settings.allow_pickle else True,
        "trust_remote_code": settings.trust_remote_code,
    }
    try:
        return Path(DiffusionPipeline.download(model, **options))
    except Exception as error:
        try:  # diffusers tries the cache after some network errors, but not after a time-out.
            return Path(DiffusionPipeline.download(model, local_files_only=True, **options))
        except Exception:
            raise _download_error(model, error) from error


def _download_error(model: str, error: Exception) -> OmniError:
    if "trust_remote_code" in str(error):
        return InputError(f"{model!r} runs code of its own. {_CODE_REMEDY}")
    if "necessary `safetensors` weights" in str(error):
        return InputError(f"{model!r} lacks safetensors weights. {_PICKLE_REMEDY}")
    try:  # diffusers words most failures alike, so ask the hub what is wrong.
        files = {file.rfilename for file in model_info(model, timeout=10).siblings or ()}
    except Exception as cause:
        answered = isinstance(cause, hub_errors.HfHubHTTPError)
        if answered and cause.response.status_code in (401, 403, 404):  # type: ignore[attr-defined]
            return InputError(
                f"{model!r} is not a folder, and Hugging Face has no such model open to you. "
                "Check the spelling; for a private or gated model, run `hf auth login`."
            )
        return OmniError(
            f"{model!r} is not fully downloaded, and Hugging Face cannot be reached "
            f"({summarize(cause)}). Check the network and HF_HUB_OFFLINE, or give a local folder."
        )
    if INDEX not in files:
        return InputError(f"{model!r} has no {INDEX}. Give the id of a whole diffusers pipeline.")
    return OmniError(
        f"Could not download {model!r} ({summarize(error)}). Check the disk, the network and your "
        "access to the model, and try again."
    )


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
        raise InputError(f"{model!r} runs code of its own ({', '.join(foreign)}). {_CODE_REMEDY}")


def _check_weights(home: Path, settings: Settings) -> str | None:
    """Returns the variant to load, such as "fp16", when the folder has no plain weights."""
    stems = ("diffusion_pytorch_model", "model")
    files = sorted(file for stem in stems for file in home.glob(f"{stem}*.safetensors"))
    if not files and not settings.allow_pickle and (pickled := next(home.glob("*.bin"), None)):
        raise InputError(f"{pickled} is a pickle, with no safetensors beside it. {_PICKLE_REMEDY}")
    variants = {file: file.stem.partition(".")[2].partition("-")[0] for file in files}
    variant = min(variants.values(), default="")
    for file in (file for file in files if variants[file] == variant):
        try:
            with safe_open(file, "pt"):
                pass
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{file} is truncated or damaged ({error}). Delete {file.resolve()}, and download "
                "or copy it again."
            ) from error
    return variant or None


def _model_class(library: str, name: str) -> Any:
    from diffusers import pipelines

    if library in ("diffusers", "transformers"):
        kind = getattr(importlib.import_module(library), name, None)
    else:
        kind = getattr(getattr(pipelines, str(library), None), name, None)
    # Containers, such as MultiControlNetModel, have loaders of their own.
    loader = getattr(getattr(kind, "from_pretrained", None), "__qualname__", "")
    return kind if loader.startswith(("ModelMixin.", "PreTrainedModel.")) else None


def _load_model(kind: Any, home: Path, variant: str | None, options: dict[str, Any]) -> Any:
    """The pipeline's own loader would fill missing tensors with noise, and only warn."""
    options = dict(options, variant=variant, output_loading_info=True)
    if kind.from_pretrained.__qualname__.startswith("PreTrainedModel."):
        options["dtype"] = options.pop("torch_dtype")
    model, report = kind.from_pretrained(str(home), **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The weights in {home} lack {len(missing)} of {kind.__name__}'s tensors, such as "
            f"{missing[0]}. Check that they belong with its config.json, or download them again."
        )
    return model
