"""Swirl, an example of a model family. Its models paint abstract pictures from a seed.

Every `omni` command imports this file, so it imports no torch. The record names the rest of the
package by reference, and omni imports each part when it needs it.
"""

from collections.abc import Sequence
from pathlib import Path

from omni_core.plugin import Family, ModelFiles, Recipe, model_config


def recognize(files: ModelFiles) -> Sequence[str]:
    """Returns the kinds of a Swirl model's stages, and nothing for any other model."""
    if model_config(files).get("model_type") == "swirl":
        return ["paint"]
    return []


SWIRL = Family(
    name="swirl",
    contract="1.4",
    title="Swirl",
    recipes=[Recipe(Path(__file__).with_name("swirl.yaml"))],
    recognize=recognize,
    stages={"paint": "omni_example_family.stage:PaintStage"},
    keys={"paint": "omni_example_family.keys:PaintKeys"},
    seeded_checkpoint="omni_example_family.seeded:save_checkpoint",
    sample_request="omni_example_family.seeded:sample_request",
)
