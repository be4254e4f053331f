"""The part of a MiniMax-H3 checkpoint that one stage loads, in either layout."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_layers, check_vocabulary
from omni_core.checkpoints.components import is_outline
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pipeline import Checkpoint, load_model
from omni_core.checkpoints.pretrained import explaining_failures
from omni_core.checkpoints.repository import Repository, join
from omni_core.checkpoints.skeleton import Stored
from omni_core.checkpoints.weights import choose_weights, files_at_hand, require_variant
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import ARGUMENT, Settings
from omni_core.families.minimax_h3 import fasth3, layout, native
from omni_core.families.minimax_h3.options import DENOISERS, for_references
from omni_core.families.minimax_h3.pipeline import MiniMaxH3Pipeline
from omni_core.weights.offload.structure import DECLARATION

_CLASSES = {
    "text_encoder": (transformers, "Qwen3VLForConditionalGeneration"),
    "vae": (diffusers, "AutoencoderKLMiniMaxH3"),
    "audio_vae": (diffusers, "AutoencoderKLMiniMaxH3Audio"),
    **dict.fromkeys(layout.PARTITIONS, (diffusers, "MiniMaxH3Transformer3DModel")),
}
_NEEDS = {
    "encoder": ("text_encoder", "tokenizer", "processor", "vae", "audio_vae"),
    "denoiser": (*layout.PARTITIONS, "scheduler", "audio_scheduler"),
    "decoder": ("vae", "audio_vae"),
}
_ENCODER_LAYERS = 51  # The model reads the input of the last of these.


class H3Checkpoint(Checkpoint):
    def __init__(self, stage: StageConfig, weights: bool = True) -> None:
        self.name, part = stage.model or "", stage.values.get("model_stage")
        self.parts = tuple(_NEEDS) if part is None else (part,)
        open_model(self.name, stage.settings.revision, partial(self._open, stage, weights))

    def _open(self, stage: StageConfig, weights: bool, repository: Repository) -> None:
        self._repository, self.folder = repository, repository.folder
        layout.download_descriptions(repository)
        self._partitions = layout.partitions(repository)
        self.denoisers = self._denoisers(stage.values.get("task_type"))
        self.fasth3 = fasth3.find(stage.settings.lora)
        if self.fasth3:
            self.fasth3.check_use(stage.settings.offload, "transformer_ref" in self.denoisers)
        settings = _share(stage.settings, self.parts)
        if "transformer" not in self.denoisers:
            settings = replace(settings, lora=for_references(settings.lora))
        self.settings = self._settings = replace(settings, lora=()) if self.fasth3 else settings
        self.dtype, self.others = getattr(torch, settings.dtype), []
        if weights and "encoder" in self.parts and not find_spec("torchvision"):
            raise InputError("MiniMax-H3's encoder needs torchvision. Install `omni-core[vision]`.")

        unused = layout.PARTITIONS.keys() - self.denoisers
        self._names = [n for own in self.parts for n in _NEEDS[own] if n not in unused]
        home = self._partitions.get(self.denoisers[0], "")
        names = (layout.INDEX,) if self._partitions else (layout.MODULAR_INDEX, layout.INDEX)
        indexes = [join(home, name) for name in names]
        self.index = repository.read_json(next(filter(repository.has, indexes), indexes[-1]))
        self._refuse_students()
        stored = {name: self._stored(name) for name in _CLASSES if name not in unused}
        self.models = {name: own for name, own in stored.items() if name in self._names}
        self._shapes = {
            name: self._skeleton(own)
            for name, own in stored.items()
            if name != "text_encoder" or name in self.models
        }
        homes = [self._subfolder(model) for model in self.models.values()]
        if weights or not is_outline(repository, homes):
            self._find_files(homes, download=weights)
        self._refuse_additions()
        self.pipeline_class = MiniMaxH3Pipeline.shaped_like(self._shapes, self.index)
        if self.fasth3:
            self.fasth3.check_fit(self._shapes["transformer"])
            self.index[DECLARATION] = fasth3.STRATEGIES

    def _find_files(self, homes: list[str], download: bool) -> None:
        """Checks the files of the stage's own components, and downloads no others."""
        repository = self._repository
        for name in self._names:
            repository.download_metadata(self._home(name))
            if name in ("tokenizer", "processor"):
                check_vocabulary(repository, self._home(name))
        # A variant speaks to every stage, and may exist only for another stage's components.
        require_variant(repository, [*homes, *map(self._home, _CLASSES)], self.settings.variant)
        chosen, file_names = {}, {}
        for name, stored in self.models.items():
            subfolder = self._subfolder(stored)
            if stored.config is None:
                chosen[name] = choose_weights(repository, subfolder, self.settings)
                file_names[name] = chosen[name].file_names()
            else:
                file_names[name] = native.weight_files(repository, subfolder, self.settings)
        if download:
            repository.download(file for files in file_names.values() for file in files)
        for name, stored in self.models.items():
            weights, files = chosen.get(name), files_at_hand(repository, file_names[name])
            self.models[name] = replace(stored, weights=weights, files=files)
            if weights:
                check_layers(str(stored.home), self._shapes[name], weights.tensor_names())

    @cached_property
    def skeletons(self) -> dict[str, nn.Module]:
        return {name: _trimmed(name, self._shapes[name]) for name in self.models}

    def load(self, defer_casts: bool = False) -> Any:
        with explaining_failures(self.name):
            loaded = {name: self._load(name, defer_casts) for name in dict.fromkeys(self._names)}
        pipeline = self.pipeline_class()
        pipeline.update_components(**loaded)
        return pipeline

    def _load(self, name: str, defer_casts: bool) -> Any:
        home = self.folder / self._home(name)
        if name == "tokenizer":
            return transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False)
        if name == "processor":
            return transformers.Qwen3VLProcessor.from_pretrained(home, trust_remote_code=False)
        if name not in self.models:
            if not self._partitions:
                return diffusers.MiniMaxH3Scheduler.from_pretrained(home)
            shifts = self.index[layout.NATIVE_KEY]["sigma_shift_scales"]
            return diffusers.MiniMaxH3Scheduler(shifts["video" if name == "scheduler" else "audio"])
        stored, adapter = self.models[name], self.fasth3 if name == "transformer" else None
        if stored.config is not None:
            model = native.fill(name, self._skeleton(stored), stored.files, home)
        else:
            skeleton = self._skeleton(stored) if defer_casts and not adapter else None
            model = load_model(stored, skeleton, self.dtype)
        if adapter:
            adapter.fuse(model)
        return _trimmed(name, model)

    def _refuse_students(self) -> None:
        """Whole checkpoints that were distilled from this one load, but would run wrongly."""
        stated = self.index.get(layout.NATIVE_KEY)
        is_native = isinstance(stated, dict) and stated.get("base_schedule")
        if is_native or self._repository.has(layout.STUDENT):
            raise InputError(
                f"{self.name} is distilled, with a schedule of its own in "
                f"{'`base_schedule`' if is_native else layout.STUDENT}, which is not available in "
                "this release. Use MiniMax-H3 itself, with the dense FastH3 adapter for four steps."
            )

    def _refuse_additions(self) -> None:
        """diffusers would drop the layers that a variant adds, and only warn."""
        for name in self.models.keys() & self.denoisers:
            stored = self.models[name]
            if any(fasth3.GATE in key for key in stored.header):
                raise InputError(f"{self.name} {fasth3.NO_SPARSE_KERNEL}")
            added = stored.header.keys() - {*self._shapes[name].state_dict(), "rope.inv_freq"}
            if added and not self._partitions:  # Native names are checked as they are converted.
                raise InputError(
                    f"{stored.home} has tensors that MiniMax-H3 has not, such as {min(added)}. "
                    "Use the makers' own checkpoint."
                )

    def _denoisers(self, task_type: str | None) -> list[str]:
        folders = [name for name in layout.PARTITIONS if self._repository.has_folder(name)]
        present = list(self._partitions) or folders
        if task_type is None:
            return present[:1] or ["transformer"]
        wanted = list(layout.PARTITIONS) if task_type == "combined" else [DENOISERS[task_type]]
        for name in wanted:
            if name not in present:
                own = layout.PARTITIONS[name] if self._partitions else name
                raise MissingFileError(
                    f"{self.name} has no folder {own}, which --task-type {task_type} needs. "
                    "Download it, or choose another task type."
                )
        return wanted

    def _home(self, name: str) -> str:
        """A component's folder in the repository."""
        if not self._partitions:
            return name
        partition = self._partitions[name if name in self.denoisers else self.denoisers[0]]
        folder = {"vae": "video_vae", "transformer_ref": "transformer"}.get(name, name)
        return join(partition, folder)

    def _subfolder(self, stored: Stored) -> str:
        return stored.home.relative_to(self.folder).as_posix()

    def _stored(self, name: str) -> Stored:
        """A component as its configuration describes it, with no weights yet."""
        home, config = self.folder / self._home(name), None
        if not home.is_dir():
            raise MissingFileError(f"{home} is missing. Download or copy the checkpoint again.")
        if self._partitions and name != "text_encoder":
            home, config = native.describe(name, home)
        return Stored(getattr(*_CLASSES[name]), home, [], config=config)

    def _skeleton(self, stored: Stored) -> nn.Module:
        if (skeleton := stored.skeleton(self.dtype)) is None:
            raise InputError(
                f"{stored.home} is quantized, or its config.json is not that of a "
                f"{stored.kind.__name__}. Use the makers' own checkpoint."
            )
        return skeleton


def _trimmed(name: str, model: Any) -> nn.Module:
    """Drops the fifth of the text encoder whose results are never read."""
    if name == "text_encoder":
        del model.model.language_model.layers[_ENCODER_LAYERS:]
        model.lm_head = nn.Identity()
    trimmed: nn.Module = model
    return trimmed


def _share(settings: Settings, parts: tuple[str, ...]) -> Settings:
    """A flag speaks to every stage, so it is left to those that have what it concerns."""
    roles = {"encoder": {"text_encoder", "vae"}, "denoiser": {"dit"}, "decoder": {"vae"}}
    own, offloaded = set().union(*map(roles.__getitem__, parts)), settings.offload.components
    idle: Mapping[str, object] = {
        "lora": "dit" not in own and settings.lora,
        "cache": "dit" not in own and settings.cache,
        "offload": offloaded and own.isdisjoint(offloaded),
        "vae_tiling": "vae" not in own and settings.was_argument("vae_tiling"),
    }
    unset: dict[str, Any] = vars(Settings())
    for name in filter(idle.get, idle):
        if (source := settings.sources[name]) not in (ARGUMENT, "OMNI_OFFLOAD"):
            raise InputError(f"{source}: The {parts[0]} has no use for this `{name}`. Remove it.")
        settings = replace(settings, **{name: unset[name]})
    return settings
