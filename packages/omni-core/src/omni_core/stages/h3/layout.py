"""Recognises MiniMax-H3's two layouts."""

from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.repository import Repository

PARTITIONS = {"transformer": "FL2VA", "transformer_ref": "Ref2VA"}
"""A native snapshot has a whole pipeline for each denoiser."""
NATIVE_KEY = "_minimax_h3"
INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
STUDENT = "fastvideo_inference.json"
"""Marks FastVideo's whole checkpoints, which are otherwise laid out as the base model is."""

_INDEXES = (INDEX, MODULAR_INDEX, *(f"{name}/{INDEX}" for name in PARTITIONS.values()))
_DESCRIPTIONS = ("model_index.json", "config.json", "metadata.json", STUDENT)


def is_h3(model: str, revision: str | None = None) -> bool | None:
    """The first index decides, so another family costs only its own. None if there is none."""
    try:
        return open_model(model, revision, _is_h3)
    except MissingFileError:
        return None


def _is_h3(repository: Repository) -> bool:
    index = repository.read_json(next(filter(repository.has, _INDEXES), INDEX))
    return index.get("_class_name") in ("MiniMaxH3ModularPipeline", "MiniMaxH3Pipeline")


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
