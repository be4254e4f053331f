"""Opens the part of a MiniMax-H3 checkpoint that one stage loads, in either layout."""

from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_layers, check_vocabulary
from omni_core.checkpoints.components import has_only_configs
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.checkpoints.pretrained import explaining_failures
from omni_core.checkpoints.quantized_component import (
    QuantizedComponent,
    files_by_component,
    given_file,
)
from omni_core.checkpoints.repository import Repository, join
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.checkpoints.stored_models import load_model
from omni_core.checkpoints.weights import choose_weights, downloaded_files, require_variant
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.layers import PIPELINE_PARTS
from omni_core.config.quantization import Quantization, Scheme
from omni_core.config.settings import Settings
from omni_core.families.minimax_h3 import adaln, fasth3, layout, native, nvfp4_decoder, vsa
from omni_core.families.minimax_h3.keys import parts_of
from omni_core.families.minimax_h3.options import DENOISERS, for_references
from omni_core.families.minimax_h3.pipeline import MiniMaxH3Pipeline
from omni_core.families.minimax_h3.stage_settings import (
    check_family_keys,
    settings_for_parts,
    student_for,
)
from omni_core.families.minimax_h3.student import read_student
from omni_core.weights.offload.structure import DECLARATION
from omni_core.weights.quantized.selection import choose_layers

_MODEL_CLASSES = {
    "text_encoder": (transformers, "Qwen3VLForConditionalGeneration"),
    "vae": (diffusers, "AutoencoderKLMiniMaxH3"),
    "audio_vae": (diffusers, "AutoencoderKLMiniMaxH3Audio"),
    **dict.fromkeys(layout.PARTITIONS, (diffusers, "MiniMaxH3Transformer3DModel")),
}
_COMPONENTS_OF_PART = {
    "encoder": ("text_encoder", "tokenizer", "processor", "vae", "audio_vae"),
    "denoiser": (*layout.PARTITIONS, "scheduler", "audio_scheduler"),
    "decoder": ("vae", "audio_vae"),
}
_ENCODER_LAYERS = 51  # The prompt's embeddings are the hidden states that enter the 51st layer.


class H3Checkpoint(Checkpoint):
    """An H3Checkpoint has the components of the whole model, or of the part that a stage runs."""

    def __init__(self, stage: StageConfig, weights: bool = True) -> None:
        """Finds and checks the files. Without `weights`, it downloads no weights."""
        self.name = stage.model or ""
        self.parts = parts_of(stage.values)
        """Which of "encoder", "denoiser" and "decoder" the stage runs."""
        check_family_keys(stage, self.parts)
        if stage.settings.components or stage.settings.base_model:
            raise InputError(
                "MiniMax-H3 takes neither `components` nor `base_model`. Give its folder or id as "
                'the model, and a file of weights in `quantization`, as {"transformer": {"file": '
                "...}}."
            )
        for name in PIPELINE_PARTS:
            if getattr(stage.settings, name):
                raise InputError(
                    f"MiniMax-H3 cannot be given `{name}`. Remove it. A file of weights goes in "
                    '`quantization`, as {"transformer": {"file": ...}}.'
                )
        self._offloads_adaln = bool(stage.values.get("minimax_h3_adaln_offload"))
        self.adaln_cache_bytes = (
            adaln.OFFLOADED_CACHE_BYTES if self._offloads_adaln else adaln.CACHE_BYTES
        )
        if stage.values.get("minimax_h3_adaln_cache") is False:
            self.adaln_cache_bytes = 0
        open_model(
            self.name, stage.settings.revision, partial(self._open_repository, stage, weights)
        )

    def _open_repository(self, stage: StageConfig, weights: bool, repository: Repository) -> None:
        self._repository = repository
        self.folder = repository.folder
        layout.download_descriptions(repository)
        self._partitions = layout.partitions(repository)
        self.denoisers = self._choose_denoisers(stage.values.get("task_type"))
        self._take_settings(stage.settings)
        self.other_weight_files = []
        if weights and "encoder" in self.parts and not find_spec("torchvision"):
            raise InputError("MiniMax-H3's encoder needs torchvision. Install `omni-core[vision]`.")
        self.index = self._read_index()
        self._refuse_base_schedule()
        self._take_student(stage)
        self._describe_components(download=weights)
        self._take_quantization()
        homes = [self._weights_folder(model) for model in self.models.values()]
        if weights or not has_only_configs(repository, homes):
            self._find_files(homes, download=weights)
        self._check_added_layers()
        self._take_video_decoder(stage.values.get("video_vae_decoder"), download=weights)
        self.pipeline_class = MiniMaxH3Pipeline.shaped_like(self._full_skeletons, self.index)
        if self.fasth3:
            self.fasth3.check_fit(self._full_skeletons["transformer"])
            self.index[DECLARATION] = fasth3.STRATEGIES

    def _take_settings(self, stage_settings: Settings) -> None:
        """Keeps the settings that concern this stage's parts, and sets a FastH3 adapter apart."""
        self.fasth3 = fasth3.find(stage_settings.lora)
        if self.fasth3:
            self.fasth3.check_use(stage_settings.offload, "transformer_ref" in self.denoisers)
        settings = settings_for_parts(stage_settings, self.parts)
        if "transformer" not in self.denoisers:
            settings = replace(settings, lora=for_references(settings.lora))
        if self.fasth3:  # It is fused as the weights load, unlike an ordinary LoRA.
            settings = replace(settings, lora=())
        self.settings = self._settings = settings
        self.dtype = getattr(torch, settings.dtype)

    def _take_student(self, stage: StageConfig) -> None:
        """Finds the schedule and the attention of FastH3, be it an adapter or the checkpoint."""
        student = read_student(self._repository, self.name)
        if student and (self.fasth3 or self.settings.lora):
            raise InputError(f"{self.name} is a whole FastH3, which takes no LoRA. Leave it out.")
        if student and "transformer_ref" in self.denoisers:
            raise InputError("A FastH3 checkpoint is refused with Ref2VA. Use --task-type fl2va.")
        if self.fasth3:
            student = self.fasth3.student
        self.student = student_for(stage, student) if "denoiser" in self.parts else student
        self._sparsity = self.student.sparsity if self.student else None

    def _take_video_decoder(self, source: Any, download: bool) -> None:
        self._video_decoder = None
        if source and "decoder" in self.parts:
            self._video_decoder = nvfp4_decoder.find_decoder(source, download)
        if self._video_decoder:
            self._video_decoder.install(self._full_skeletons["vae"])

    def _read_index(self) -> dict[str, Any]:
        if self._partitions:
            name = join(self._partitions.get(self.denoisers[0], ""), layout.INDEX)
        elif self._repository.has(layout.MODULAR_INDEX):
            name = layout.MODULAR_INDEX
        else:
            name = layout.INDEX
        return self._repository.read_json(name)

    def _describe_components(self, download: bool) -> None:
        """Lists the components to load, and builds the skeletons that give the model's geometry."""
        unused = layout.PARTITIONS.keys() - self.denoisers
        self._component_names: list[str] = []
        for part in self.parts:
            self._component_names += [
                name for name in _COMPONENTS_OF_PART[part] if name not in unused
            ]
        described = {name: self._stored(name) for name in _MODEL_CLASSES if name not in unused}
        for name, file in files_by_component(self.settings, described).items():
            if name == "transformer" and self.fasth3:
                raise InputError(
                    "FastH3's adapter is fused into float weights, so it cannot go with a "
                    "quantized file. Leave the file out, and quantize on load."
                )
            if name == "transformer" and self._sparsity:
                raise InputError(
                    "A quantized file cannot give FastH3 the gates of its sparse attention. Leave "
                    "the file out, and quantize on load."
                )
            if name in self._component_names:
                own, files = described[name], given_file(file, download)
                described[name] = QuantizedComponent(
                    own.model_class, own.folder, files, config=own.config
                )
        self.models = {
            name: stored for name, stored in described.items() if name in self._component_names
        }
        # Every part needs the shapes of the denoiser and the VAEs, even if it does not load them.
        self._full_skeletons = {
            name: self._skeleton(stored)
            for name, stored in described.items()
            if name != "text_encoder" or name in self.models
        }
        if self._sparsity:
            vsa.install(self._full_skeletons["transformer"], self._sparsity)
        if self._offloads_adaln:
            for name in self.denoisers:
                adaln.offload(self._full_skeletons[name])

    def _take_quantization(self) -> None:
        """Checks `quantization` against the whole model, and keeps what concerns this stage."""
        quantization = self.settings.quantization_on_load
        if quantization is None:
            return
        encoder = self._skeleton(self._stored("text_encoder"))
        whole = self._full_skeletons | {
            "text_encoder": _without_unused_layers("text_encoder", encoder)
        }
        chosen = choose_layers(quantization, whole)
        schemes = {
            f"{layer.component}.{layer.name}": Scheme(layer.method)
            for layer in chosen
            if layer.component in self.models
        }
        source = self.settings.sources["quantization"]
        if not schemes and source.is_for_one_stage:
            raise InputError(
                f"{source}: The {self.parts[0]} has no use for this `quantization`. Remove it."
            )
        own_part = Quantization(by_prefix=schemes) if schemes else None
        self.settings = self._settings = replace(self.settings, quantization=own_part)

    def _find_files(self, homes: list[str], download: bool) -> None:
        """Checks the files of the stage's own components, and downloads no others."""
        repository = self._repository
        for name in self._component_names:
            repository.download_metadata(self._folder_of(name))
            if name in ("tokenizer", "processor"):
                check_vocabulary(repository, self._folder_of(name))
        # A variant is given to every stage, and may exist only for another stage's components.
        require_variant(
            repository, [*homes, *map(self._folder_of, _MODEL_CLASSES)], self.settings.variant
        )
        chosen = {}
        file_names = {}
        stored_here = {
            name: stored
            for name, stored in self.models.items()
            if not isinstance(stored, QuantizedComponent)
        }
        for name, stored in stored_here.items():
            subfolder = self._weights_folder(stored)
            if stored.config is None:  # Only native components have a translated configuration.
                chosen[name] = choose_weights(repository, subfolder, self.settings)
                file_names[name] = chosen[name].file_names()
            else:
                file_names[name] = native.weight_files(repository, subfolder, self.settings)
        if download:
            repository.download(file for files in file_names.values() for file in files)
        for name, stored in stored_here.items():
            weights = chosen.get(name)
            files = downloaded_files(repository, file_names[name])
            self.models[name] = replace(stored, weights=weights, files=files)
            if weights:
                check_layers(str(stored.folder), self._full_skeletons[name], weights.tensor_names())

    @cached_property
    def skeletons(self) -> dict[str, nn.Module]:
        return {
            name: _without_unused_layers(name, self._full_skeletons[name]) for name in self.models
        }

    def load(self, defer_casts: bool = False) -> Any:
        with explaining_failures(self.name):
            loaded = {
                name: self._load(name, defer_casts) for name in dict.fromkeys(self._component_names)
            }
        pipeline = self.pipeline_class()
        pipeline.update_components(**loaded)
        return pipeline

    def _load(self, name: str, defer_casts: bool) -> Any:
        home = self.folder / self._folder_of(name)
        if name == "tokenizer":
            return transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False)
        if name == "processor":
            return transformers.Qwen3VLProcessor.from_pretrained(home, trust_remote_code=False)
        if name not in self.models:
            return self._load_scheduler(name, home)
        if name in self.denoisers:
            return self._load_denoiser(name, home, defer_casts)
        model = self._load_model(name, home, defer_casts)
        if name == "vae" and self._video_decoder:
            self._video_decoder.install(model)
        return _without_unused_layers(name, model)

    def _load_denoiser(self, name: str, home: Path, defer_casts: bool) -> Any:
        if self.fasth3:
            model = self._load_model(name, home, defer_casts=False)
            self.fasth3.fuse(model)
            if self._sparsity:
                vsa.install(model, self._sparsity, self.fasth3.gates())
        elif self._sparsity:  # diffusers' loader would drop the gates.
            stored = self.models[name]
            model = self._skeleton(stored)
            vsa.install(model, self._sparsity)
            native.fill(name, model, stored.files, home, converts=False)
        else:
            model = self._load_model(name, home, defer_casts)
        if self._offloads_adaln:
            adaln.offload(model)
        return model

    def _load_model(self, name: str, home: Path, defer_casts: bool) -> Any:
        stored = self.models[name]
        if isinstance(stored, QuantizedComponent):
            return stored.load(self.dtype)
        if stored.config is not None:
            return native.fill(name, self._skeleton(stored), stored.files, home)
        return load_model(stored, self._skeleton(stored) if defer_casts else None, self.dtype)

    def _load_scheduler(self, name: str, home: Path) -> Any:
        if not self._partitions:
            return diffusers.MiniMaxH3Scheduler.from_pretrained(home)
        shifts = self.index[layout.NATIVE_KEY]["sigma_shift_scales"]
        return diffusers.MiniMaxH3Scheduler(shifts["video" if name == "scheduler" else "audio"])

    def _refuse_base_schedule(self) -> None:
        """Refuses native checkpoints distilled from this model, which load but run wrongly."""
        native_index = self.index.get(layout.NATIVE_KEY)
        if isinstance(native_index, dict) and native_index.get("base_schedule"):
            raise InputError(
                f"{self.name} is distilled, with a schedule of its own in `base_schedule`, which "
                "is not available in this release. Use MiniMax-H3 itself, or FastH3."
            )

    def _check_added_layers(self) -> None:
        """Refuses layers that diffusers would drop with only a warning, and missing VSA gates."""
        for name in self.models.keys() & self.denoisers:
            stored = self.models[name]
            if isinstance(stored, QuantizedComponent):  # Its file must fit exactly.
                continue
            skeleton = self._full_skeletons[name]
            if self._sparsity and not self.fasth3:
                missing = vsa.gate_shapes(skeleton).keys() - stored.header.keys()
                if missing and stored.header:
                    raise InputError(
                        f"{stored.folder} lacks {min(missing)}, which its sparse attention needs. "
                        "Download it again."
                    )
            elif any(vsa.GATE in key for key in stored.header):
                raise InputError(
                    f"{self.name} is VSA FastH3, but no {layout.STUDENT} gives its sparsity and "
                    "its schedule. Put its makers' file of that name beside its index."
                )
            expected = {*skeleton.state_dict(), "rope.inv_freq"}
            added = stored.header.keys() - expected
            if added and not self._partitions:  # Native names are checked as they are converted.
                raise InputError(
                    f"{stored.folder} has tensors that MiniMax-H3 has not, such as {min(added)}. "
                    "Use the makers' own checkpoint."
                )

    def _choose_denoisers(self, task_type: str | None) -> list[str]:
        """Returns the denoisers that a task type needs, or without one the first present."""
        folders = [name for name in layout.PARTITIONS if self._repository.has_folder(name)]
        present = list(self._partitions) or folders
        if task_type is None:
            return present[:1] or ["transformer"]
        wanted = list(layout.PARTITIONS) if task_type == "combined" else [DENOISERS[task_type]]
        for name in wanted:
            if name not in present:
                folder = layout.PARTITIONS[name] if self._partitions else name
                raise MissingFileError(
                    f"{self.name} has no folder {folder}, which --task-type {task_type} needs. "
                    "Download it, or choose another task type."
                )
        return wanted

    def _folder_of(self, name: str) -> str:
        """Returns a component's folder in the repository."""
        if not self._partitions:
            return name
        partition = self._partitions[name if name in self.denoisers else self.denoisers[0]]
        folder = {"vae": "video_vae", "transformer_ref": "transformer"}.get(name, name)
        return join(partition, folder)

    def _weights_folder(self, stored: StoredModel) -> str:
        """Returns the folder of a model's weights, which for the native VAE is one level down."""
        return stored.folder.relative_to(self.folder).as_posix()

    def _stored(self, name: str) -> StoredModel:
        """Returns a component as its configuration describes it, with no weights yet."""
        home = self.folder / self._folder_of(name)
        config = None
        if not home.is_dir():
            raise MissingFileError(f"{home} is missing. Download or copy the checkpoint again.")
        if self._partitions and name != "text_encoder":
            home, config = native.describe(name, home)
        library, class_name = _MODEL_CLASSES[name]
        return StoredModel(getattr(library, class_name), home, [], config=config)

    def _skeleton(self, stored: StoredModel) -> nn.Module:
        skeleton = stored.skeleton(self.dtype)
        if skeleton is None:
            raise InputError(
                f"{stored.folder} is quantized, or its config.json is not that of a "
                f"{stored.model_class.__name__}. Use the makers' own checkpoint."
            )
        return skeleton


def _without_unused_layers(name: str, model: Any) -> nn.Module:
    """Drops the text encoder's head and last layers, a fifth of it, whose output is never read."""
    if name == "text_encoder":
        del model.model.language_model.layers[_ENCODER_LAYERS:]
        model.lm_head = nn.Identity()
    trimmed: nn.Module = model
    return trimmed
