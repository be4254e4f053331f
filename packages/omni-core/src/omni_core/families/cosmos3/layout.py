"""Tells apart the checkpoints that have Cosmos3's classes, by their transformer's activation.

The activation is what makes diffusers build one backbone's layers or another's.
"""

from omni_core.plugin import ModelFiles

_INDEX = "model_index.json"
_PIPELINE_CLASSES = ("Cosmos3OmniPipeline", "Cosmos3OmniDiffusersPipeline")

ACTIVATION = "silu"
"""Cosmos3's own activation, which is also the class's default."""


def activation_of(files: ModelFiles) -> str | None:
    """Returns the transformer's activation, or None for a model of any other classes."""
    if not files.has(_INDEX) or files.read_json(_INDEX).get("_class_name") not in _PIPELINE_CLASSES:
        return None
    activation: str = files.read_json("transformer/config.json").get("hidden_act", ACTIVATION)
    return activation
