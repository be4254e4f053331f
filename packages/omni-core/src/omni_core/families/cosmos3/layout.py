"""Tells Cosmos3's checkpoints apart. They all have the same classes."""

from collections.abc import Mapping
from typing import Any, Literal

from omni_core.plugin import ModelFiles

_INDEX = "model_index.json"
_PIPELINE_CLASSES = ("Cosmos3OmniPipeline", "Cosmos3OmniDiffusersPipeline")

Backbone = Literal["qwen3", "nemotron"]


def backbone_of(files: ModelFiles) -> Backbone | None:
    """Returns the language model that a Cosmos3 is built on, or None for any other model."""
    if not files.has(_INDEX) or files.read_json(_INDEX).get("_class_name") not in _PIPELINE_CLASSES:
        return None
    return backbone_in(files.read_json("transformer/config.json"))


def backbone_in(transformer_config: Mapping[str, Any]) -> Backbone:
    """Goes by the activation, since that is what makes diffusers build Nemotron's layers."""
    return "nemotron" if transformer_config.get("hidden_act") == "relu2" else "qwen3"
