"""Reads what diffusers knows of single files and of ControlNets, which it does not make public."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

MODEL_CLASS_KEY = "_class_name"
"""The key under which a diffusers model's config.json names its class."""


class InferredType(NamedTuple):
    """An InferredType is what diffusers takes a file for."""

    name: str
    """diffusers' own name for it, such as "xl_base". It is "v1" for whatever is unknown too."""
    repository: str
    """The id from which `from_single_file` takes the configuration."""


def known_type(name: str) -> InferredType:
    """Returns the type that diffusers has under this name."""
    from diffusers.loaders.single_file_utils import DIFFUSERS_DEFAULT_PIPELINE_PATHS

    paths = DIFFUSERS_DEFAULT_PIPELINE_PATHS[name]
    return InferredType(name, paths["pretrained_model_name_or_path"])


def infer_type(tensors: Mapping[str, Any]) -> InferredType | None:
    """Returns what `from_single_file` would take these tensors for, or None if it would fail."""
    from diffusers.loaders import single_file_utils

    infer: Any = single_file_utils.infer_diffusers_model_type
    try:
        return known_type(infer(tensors))
    except (LookupError, ValueError, UnboundLocalError):  # It knows the names, and not the shapes.
        return None


def runs_one_net(container_class: Any) -> bool:
    """Returns whether a container of ControlNets would refuse, as it ran, to have several."""
    return "only supports a single" in inspect.getsource(container_class.forward)
