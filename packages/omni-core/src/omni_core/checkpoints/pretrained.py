"""Downloads and loads a checkpoint that is laid out as transformers saves one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from omni_core.api import InputError, OmniError
from omni_core.checkpoints.checks import check_loaded, check_quantization
from omni_core.checkpoints.errors import CODE_REMEDY
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import TRANSFORMERS, Weights, choose_weights, require_variant
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize


def find_weights(repository: Repository, settings: Settings) -> Weights:
    """The weights of a repository that holds one model. They are not downloaded yet."""
    weights = choose_weights(repository, "", settings, TRANSFORMERS)
    require_variant(repository, [""], settings.variant)
    weights.file_names()
    return weights


def check_stated_quantization(repository: Repository) -> None:
    config = repository.read_json("config.json")
    stated = config.get("quantization_config")
    stated = stated or (config.get("text_config") or {}).get("quantization_config")
    check_quantization(repository.name, stated, is_transformers=True)


def load_weights(
    kind: Any,
    folder: Path,
    config: Any,
    settings: Settings,
    dtype: torch.dtype,
    attention: str | None = "eager",
) -> Any:
    """Loads a model of the class `kind` from a folder whose weights are downloaded."""
    weights = choose_weights(Repository.local(folder), "", settings, TRANSFORMERS)
    with explaining_failures(str(folder)):
        model, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            attn_implementation=attention,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **weights.loader_options,
        )
    check_loaded(str(folder), model, report)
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
