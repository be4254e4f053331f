"""Chooses a model's weight files by variant and format, and downloads and checks them."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from omni_core.checkpoints.errors import PICKLE_REMEDY, MissingFileError
from omni_core.checkpoints.headers import check_whole, read_headers
from omni_core.checkpoints.repository import Repository, join
from omni_core.config.settings import Settings
from omni_core.plugin.errors import InputError

# The stems of the weight files that each library writes.
TRANSFORMERS = ("model", "pytorch_model")
DIFFUSERS = ("diffusion_pytorch_model",)

_STEM = r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)"
_FORMAT = r"\.(?P<format>safetensors|bin)"
_VARIANT = r"(?:\.(?P<variant>(?!.*-of-\d)[\w-]+))?"
_ENTRY_NAMES = [
    re.compile(_STEM + _VARIANT + _FORMAT),
    re.compile(_STEM + _FORMAT + r"\.index" + _VARIANT + r"\.json"),
    re.compile(_STEM + _FORMAT + _VARIANT + r"\.index\.json"),  # As early diffusers wrote it.
]
_PREFERRED_VARIANTS = {
    "float32": (None, "fp32", "fp16", "bf16"),
    "float16": ("fp16", None, "fp32", "bf16"),
    "bfloat16": ("bf16", "fp16", None, "fp32"),
}


@dataclass(frozen=True)
class WeightFiles:
    """Weights are one set of a model's weight files: a single file, or an index and its shards."""

    repository: Repository
    subfolder: str
    entry: str
    """The single file, or the index."""
    variant: str | None
    is_pickled: bool

    @property
    def is_sharded(self) -> bool:
        """Whether `entry` is an index of several files."""
        return self.entry.endswith(".json")

    @property
    def loader_options(self) -> dict[str, object]:
        """The arguments that make `from_pretrained` read exactly these files."""
        return {"variant": self.variant, "use_safetensors": not self.is_pickled}

    def file_names(self) -> list[str]:
        """Returns the names of the files that hold the tensors, or refuses if any is missing."""
        if missing := self.missing_shards():
            raise MissingFileError(
                f"{self.repository.name} lacks {missing[0]}. Download or copy it again."
            )
        return self._shards() if self.is_sharded else [self.entry]

    def missing_shards(self) -> list[str]:
        """Returns the files that the index names and the repository lacks."""
        if not self.is_sharded:
            return []
        return [name for name in self._shards() if not self.repository.has(name)]

    def download(self) -> list[Path]:
        """Downloads them, and returns the safetensors files, each checked to be whole."""
        self.repository.download(self.file_names())
        return self.downloaded_files()

    def downloaded_files(self) -> list[Path]:
        """Returns the safetensors files if they are all on this disk, and otherwise nothing."""
        return downloaded_files(self.repository, self.file_names())

    def tensor_names(self) -> list[str]:
        """Returns the tensors' names, as far as is known without downloading or unpickling any."""
        return list(
            self._weight_map() if self.is_sharded else read_headers(self.downloaded_files())
        )

    def _shards(self) -> list[str]:
        return sorted({join(self.subfolder, shard) for shard in self._weight_map().values()})

    def _weight_map(self) -> dict[str, str]:
        shards = self.repository.read_json(self.entry).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise InputError(
                f"{self.repository.folder / self.entry} is damaged (it names no shards). Download "
                "or copy it again."
            )
        return shards


def available_weights(
    repository: Repository, subfolder: str, stems: Collection[str] = (*DIFFUSERS, *TRANSFORMERS)
) -> list[WeightFiles]:
    """Returns every set of weights in a folder, in all its variants and formats."""
    available = []
    for name in repository.files(subfolder):
        for pattern in _ENTRY_NAMES:
            match = pattern.fullmatch(PurePosixPath(name).name)
            if match and match["stem"] in stems:
                is_pickled = match["format"] == "bin"
                available.append(
                    WeightFiles(repository, subfolder, name, match["variant"], is_pickled)
                )
                break
    return available


def choose_weights(
    repository: Repository,
    subfolder: str,
    settings: Settings,
    stems: Collection[str] = (*DIFFUSERS, *TRANSFORMERS),
) -> WeightFiles:
    """Returns the variant that was asked for if the folder has it, or the best for the dtype."""
    candidates = available_weights(repository, subfolder, stems)
    if repository.is_partial:
        # A variant that another run asked for may be another model, and not only another precision.
        stand_ins = (settings.variant, *_PREFERRED_VARIANTS["float32"])
        candidates = [weights for weights in candidates if weights.variant in stand_ins]
    where = repository.describe(subfolder)
    if not candidates:
        raise MissingFileError(
            f"{where} has no weights: {next(iter(stems))}.safetensors is missing. Download or copy "
            "it again."
        )
    if settings.variant:
        asked = [weights for weights in candidates if weights.variant == settings.variant]
        candidates = asked or candidates
    safe = [weights for weights in candidates if not weights.is_pickled]
    if not safe and not settings.allow_pickle:
        raise MissingFileError(
            f"{where} lacks safetensors weights: {candidates[0].entry} is a pickle. {PICKLE_REMEDY}"
        )
    # As in diffusers, a component that lacks the variant that was asked for is loaded plain.
    preferred = _PREFERRED_VARIANTS["float32" if settings.variant else settings.dtype]

    def best_first(weights: WeightFiles) -> tuple[bool, int, str, bool]:
        # diffusers finds an index of the early form only under some paths, so it comes last.
        is_early_form = weights.entry.endswith(f".{weights.variant}.index.json")
        order = preferred.index(weights.variant) if weights.variant in preferred else len(preferred)
        # If there are both, diffusers reads the index, and transformers the single file.
        prefers_index = PurePosixPath(weights.entry).name.startswith(DIFFUSERS)
        return is_early_form, order, weights.variant or "", weights.is_sharded != prefers_index

    ranked = sorted(safe or candidates, key=best_first)
    # A folder may hold the index of a variant whose shards were never downloaded.
    return next((weights for weights in ranked if not weights.missing_shards()), ranked[0])


def require_variant(repository: Repository, subfolders: Iterable[str], variant: str | None) -> None:
    """Refuses a variant that none of these folders has."""
    if variant is None:
        return
    variants: set[str] = set()
    for subfolder in subfolders:
        available = available_weights(repository, subfolder)
        variants.update(weights.variant for weights in available if weights.variant)
    if variant in variants:
        return
    remedy = "It has no variants, so remove `variant`"
    if variants:
        remedy = f"Choose from: {', '.join(sorted(variants))}"
    raise MissingFileError(f"{repository.name} has no variant {variant!r}. {remedy}.")


def require_safetensors(weights: WeightFiles | None) -> None:
    """Refuses quantized weights that are pickled, since they cannot be mapped."""
    if weights and weights.is_pickled:
        raise InputError(
            f"{weights.repository.describe(weights.entry)} is a quantized model in a pickle. "
            "Export it again, as safetensors."
        )


def downloaded_files(repository: Repository, names: list[str]) -> list[Path]:
    """Returns those that are safetensors, each checked to be whole, once all are downloaded."""
    paths = [repository.folder / name for name in names if name.endswith(".safetensors")]
    if not all(path.is_file() for path in paths):
        return []
    for path in paths:
        check_whole(path)
    return paths
