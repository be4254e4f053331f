"""Recognises MiniMax-H3's two layouts: diffusers' and its makers' native one."""

from collections.abc import Sequence

from omni_core.checkpoints.repository import Repository
from omni_core.plugin import ModelFiles

PARTITIONS = {"transformer": "FL2VA", "transformer_ref": "Ref2VA"}
"""By denoiser, its folder in a native snapshot, which has a whole pipeline for each."""
NATIVE_KEY = "_minimax_h3"
INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
STUDENT = "fastvideo_inference.json"
"""This file marks FastVideo's distilled checkpoints, which otherwise look like the base model."""

_INDEXES = (INDEX, MODULAR_INDEX, *(f"{name}/{INDEX}" for name in PARTITIONS.values()))
_PIPELINE_CLASSES = ("MiniMaxH3ModularPipeline", "MiniMaxH3Pipeline")
_DESCRIPTIONS = (INDEX, "config.json", "metadata.json", STUDENT)


def recognize(files: ModelFiles) -> Sequence[str]:
    """Returns the kind of MiniMax-H3's stage, or nothing for another family's model.

    The first index that it finds decides, so another family's model downloads only its own index.
    """
    for name in _INDEXES:
        if files.has(name):
            is_ours = files.read_json(name).get("_class_name") in _PIPELINE_CLASSES
            return ("diffusion",) if is_ours else ()
    return ()


def partitions(repository: Repository) -> dict[str, str]:
    """Returns the folder of each denoiser's pipeline, or nothing for diffusers' layout.

    The repository may itself be one such pipeline, whose folder is then "".
    """
    folders = {name: folder for name, folder in PARTITIONS.items() if repository.has_folder(folder)}
    if not folders and repository.has(INDEX):
        native_index = repository.read_json(INDEX).get(NATIVE_KEY)
        partition = native_index.get("partition") if isinstance(native_index, dict) else None
        folders = {name: "" for name, folder in PARTITIONS.items() if folder.lower() == partition}
    return folders


def download_descriptions(repository: Repository) -> None:
    """Downloads every configuration, since a stage needs the shapes of the other parts too."""
    names = repository.listing or ()
    repository.download(name for name in names if name.endswith(_DESCRIPTIONS))
