"""Loads a checkpoint through its library's `from_pretrained`, and explains what goes wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from omni_core.api import InputError, OmniError
from omni_core.checkpoints.checks import check_loaded, check_quantization
from omni_core.checkpoints.errors import CODE_REMEDY
from omni_core.checkpoints.quantized.declaration import MODELOPT_FILE
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import TRANSFORMERS, WeightFiles, choose_weights, require_variant
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize


def find_weights(repository: Repository, settings: Settings) -> WeightFiles:
    """Returns the weights of a repository that holds one model. It does not download them."""
    weights = choose_weights(repository, "", settings, TRANSFORMERS)
    require_variant(repository, [""], settings.variant)
    weights.file_names()  # This refuses an index that lacks a shard.
    return weights


def check_model_quantization(repository: Repository) -> None:
    """Refuses a transformers model that is quantized in a way that this machine cannot load."""
    config = repository.read_json("config.json")
    text_config = config.get("text_config") or {}
    quantization = config.get("quantization_config") or text_config.get("quantization_config")
    if not quantization and repository.has(MODELOPT_FILE):  # transformers would drop its scales.
        quantization = {"quant_method": "modelopt"}
    check_quantization(repository.name, quantization, is_transformers=True)


def read_config(name: str, folder: Path, trust_remote_code: bool) -> Any:
    """Returns the transformers configuration in a folder. Messages call the model `name`."""
    from transformers import AutoConfig

    with explaining_failures(name):
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def load_checked(
    from_pretrained: Callable[..., Any], folder: Path, weights: WeightFiles, **options: Any
) -> Any:
    """Loads exactly these weights through a library's loader, and refuses them unless they fit.

    Left to themselves, the libraries fill missing tensors with noise, and only warn.
    """
    model, report = from_pretrained(
        str(folder), output_loading_info=True, **options, **weights.loader_options
    )
    check_loaded(str(folder), model, report)
    return model


def load_weights(
    model_class: Any,
    folder: Path,
    config: Any,
    settings: Settings,
    dtype: torch.dtype,
    attention: str | None = "eager",
) -> Any:
    """Loads a transformers model for inference, from a folder whose weights are downloaded."""
    weights = choose_weights(Repository.local(folder), "", settings, TRANSFORMERS)
    with explaining_failures(str(folder)):
        model = load_checked(
            model_class.from_pretrained,
            folder,
            weights,
            config=config,
            dtype=dtype,
            attn_implementation=attention,
            trust_remote_code=settings.trust_remote_code,
        )
    return model.eval().requires_grad_(False)


@contextmanager
def explaining_failures(name: str) -> Iterator[None]:
    """Turns whatever a library raises about a model's files into an error that has a remedy."""
    try:
        yield
    except (OmniError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{name!r} runs code of its own. {CODE_REMEDY}") from error
        remedy = "Check that it is complete, and made for the installed transformers or diffusers"
        if "torchvision" in str(error).lower():
            remedy = "Install `omni-core[vision]`"
        raise InputError(f"Could not load {name!r} ({summarize(error)}). {remedy}.") from error
