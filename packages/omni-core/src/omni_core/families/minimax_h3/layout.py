"""Recognises MiniMax-H3's two layouts."""

from collections.abc import Sequence

from omni_core.checkpoints.repository import Repository
from omni_core.plugin import ModelFiles

PARTITIONS = {"transformer": "FL2VA", "transformer_ref": "Ref2VA"}
"""A native snapshot has a whole pipeline for each denoiser."""
NATIVE_KEY = "_minimax_h3"
INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
STUDENT = "fastvideo_inference.json"
"""Marks FastVideo's whole checkpoints, which are otherwise laid out as the base model is."""

_INDEXES = (INDEX, MODULAR_INDEX, *(f"{name}/{INDEX}" for name in PARTITIONS.values()))
_PIPELINE_CLASSES = ("MiniMaxH3ModularPipeline", "MiniMaxH3Pipeline")
_DESCRIPTIONS = ("model_index.json", "config.json", "metadata.json", STUDENT)


def recognize(files: ModelFiles) -> Sequence[str]:
    """The first index decides, so a model of another family downloads only its own."""
    for name in _INDEXES:
        if files.has(name):
            is_ours = files.read_json(name).get("_class_name") in _PIPELINE_CLASSES
            return ("diffusion",) if is_ours else ()
    return ()


def partitions(repository: Repository) -> dict[str, str]:
    """The folder of each denoiser's pipeline. Empty for diffusers' layout.

    The repository may itself be a partition.
    """
    found = {name: title for name, title in PARTITIONS.items() if repository.has_folder(title)}
    if not found and repository.has(INDEX):
        stated = repository.read_json(INDEX).get(NATIVE_KEY)
        partition = stated.get("partition") if isinstance(stated, dict) else None
        found = {name: "" for name, title in PARTITIONS.items() if title.lower() == partition}
    return found


def download_descriptions(repository: Repository) -> None:
    """Every configuration, since a stage needs the shapes of the parts that it does not load."""
    names = repository.listing or ()
    repository.download(name for name in names if name.endswith(_DESCRIPTIONS))
