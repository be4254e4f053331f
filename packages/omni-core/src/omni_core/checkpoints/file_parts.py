"""Tells which models a single file holds, and gives their tensors the names of stock models."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, partial
from typing import Any

import torch

from omni_core.api import InputError
from omni_core.checkpoints.quantized.files import is_adapter
from omni_core.checkpoints.quantized.fill import check_fit
from omni_core.checkpoints.quantized.gguf_names import is_file_for, stock_tensors
from omni_core.checkpoints.quantized.names import (
    DENOISER_PREFIX,
    ConversionError,
    diffusers_names,
    transformers_names,
)
from omni_core.checkpoints.quantized.scaled import join_scales
from omni_core.checkpoints.quantized.stored import StoredTensor
from omni_core.checkpoints.weights_file import WeightsFile

Tensors = dict[str, StoredTensor]

TEXT_CONNECTOR = "_embeddings_connector"
"""In a denoiser's names, this marks another component, which diffusers cannot convert."""


class PartKind(StrEnum):
    """A PartKind says what some of a file's tensors are, in the words that messages use."""

    DENOISER = "a denoiser"
    VAE = "a VAE"
    AUDIO_VAE = "a VAE for sound"
    TEXT_ENCODER = "a text encoder or a language model"
    CONTROLNET = "a ControlNet"
    MOTION_MODULE = "an AnimateDiff motion module"
    LORA = "a LoRA"
    EMBEDDING = "a textual inversion embedding"
    IP_ADAPTER = "an IP-Adapter"


_HOW_TO_GIVE = {
    PartKind.DENOISER: "as the model itself",
    PartKind.VAE: "with a model, as --component vae=FILE",
    PartKind.AUDIO_VAE: "with a model, as --component audio_vae=FILE",
    PartKind.TEXT_ENCODER: (
        "with a model, as --component text_encoder=FILE, or give a language model's whole folder"
    ),
    PartKind.CONTROLNET: "with a model, as --component controlnet=FILE",
    PartKind.MOTION_MODULE: "with an AnimateDiff pipeline, as --component motion_adapter=FILE",
    PartKind.LORA: "with a model, as --lora FILE",
    PartKind.EMBEDDING: "with a model, as --textual-inversion FILE",
    PartKind.IP_ADAPTER: "with a model, as --ip-adapter FILE",
}
_PREFIXES = {
    PartKind.DENOISER: re.compile(r"(model\.)?diffusion_model\."),
    PartKind.VAE: re.compile(r"(first_stage_model|vae)\."),
    PartKind.AUDIO_VAE: re.compile(r"audio_vae\."),
    PartKind.CONTROLNET: re.compile(r"control_model\."),
    PartKind.TEXT_ENCODER: re.compile(
        r"(cond_stage_model|conditioner\.embedders\.\d+|text_encoders\.\w+)\.(transformer|model)\."
    ),
}
_NESTING = "model."
# Files carry these beside their weights.
_NOT_WEIGHTS = re.compile(
    r"^(v_pred|ztsnr|edm_\w+|edm_vpred\.\w+|model_sampling\.\w+)$"
    r"|^(model_ema|loss|(net\.)?logvar|repa_projectors)\."  # Only training uses these.
    f"|{TEXT_CONNECTOR}"
)
_IDLE_REFINER = "control_noise_refiner."
_TOKEN_TABLE = re.compile(r"(^|\.)(token_embd|token_embedding|embed_tokens|shared|wte)\.weight$")
_EMBEDDING_NAMES = re.compile(r"emb_params|clip_[lg]|string_to_(param|token)\..*|<.*>")
_OPEN_CLIP_NAMES = {
    r"^positional_embedding$": "text_model.embeddings.position_embedding.weight",
    r"^token_embedding\.": "text_model.embeddings.token_embedding.",
    r"^ln_final\.": "text_model.final_layer_norm.",
    r"^transformer\.resblocks\.": "text_model.encoder.layers.",
    r"\.ln_(\d)\.": r".layer_norm\1.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
    r"\.attn\.": ".self_attn.",
}
_SIZE_EMBEDDING_NAMES = {
    r"label_emb\.0\.0": "add_embedding.linear_1",
    r"label_emb\.0\.2": "add_embedding.linear_2",
}
# diffusers renames these only as it loads a folder.
_EARLY_ATTENTION_NAMES = {
    r"(attentions\.\d+)\.(q|k|v)(uery|ey|alue)\.": r"\1.to_\2.",
    r"(attentions\.\d+)\.proj_attn\.": r"\1.to_out.0.",
}


@dataclass(frozen=True)
class FilePart:
    """A FilePart is the tensors of one model, in a file that may hold several."""

    file: WeightsFile
    kind: PartKind
    prefix: str = ""
    """What all its names start with. It is empty for the part that no prefix marks."""

    @cached_property
    def tensors(self) -> Tensors:
        """Its tensors as they are stored, without the prefix."""
        return {name.removeprefix(self.prefix): each for name, each in self._prefixed().items()}

    @property
    def is_clip(self) -> bool:
        """Whether it is a CLIP text encoder, under transformers' names or OpenCLIP's."""
        return any(name.endswith("token_embedding.weight") for name in self.tensors)

    @property
    def width(self) -> int | None:
        """The hidden size of a text encoder."""
        tables = (each for name, each in self.tensors.items() if _TOKEN_TABLE.search(name))
        return next((table.shape[-1] for table in tables), None)

    def misplaced(self, wanted: str) -> InputError:
        """Returns the error for a file that was given as something that it is not."""
        if self.kind is PartKind.DENOISER and not self.prefix:  # It may be anything.
            return InputError(
                f"{self.file.name} does not have the tensors of {wanted}. Check that it is the "
                "right file."
            )
        return InputError(
            f"{self.file.name} is {self.kind}, and not {wanted}. Give it {_HOW_TO_GIVE[self.kind]}."
        )

    def tensors_for(
        self, model: Any, problem: str, on_meta: bool = False, may_lack_projection: bool = False
    ) -> Tensors:
        """Returns the tensors under a model's own names, or refuses them unless they fit it.

        Args:
            problem: The message for a misfit, with a `{}` for the cause.
            on_meta: No matrix is read, so the result is good only for planning.
            may_lack_projection: A CLIP encoder's projection is the identity if the file has none.
        """
        tensors = self._prefixed()
        if self.file.gguf is None:
            tensors = join_scales(self.file.name, tensors, self.file.metadata, None)
        tensors = {name.removeprefix(self.prefix): each for name, each in tensors.items()}
        if on_meta:
            tensors = {name: _unread(stored) for name, stored in tensors.items()}
        try:
            if not hasattr(model, "base_model_prefix"):
                tensors = self._in_diffusers_terms(model, tensors)
            elif self.file.gguf and "token_embd.weight" in tensors:  # These are llama.cpp's names.
                if not is_file_for(self.file.gguf, model.config):
                    raise ConversionError(f"its architecture is {self.file.gguf.architecture:.40}")
                tensors = stock_tensors(self.file.gguf, model)
            else:
                tensors = self._in_transformers_terms(model, tensors, may_lack_projection)
        except ConversionError as error:
            raise InputError(problem.replace("{}", str(error).rstrip("."))) from error
        check_fit(model, tensors, problem)
        return tensors

    def _prefixed(self) -> Tensors:
        return {
            name: stored
            for name, stored in self.file.tensors.items()
            if (name.startswith(self.prefix) if self.prefix else not _is_marked(name))
            and not _NOT_WEIGHTS.search(name.removeprefix(self.prefix))
        }

    def _in_diffusers_terms(self, model: Any, tensors: Tensors) -> Tensors:
        targets = model.state_dict().keys()
        is_original_controlnet = "input_hint_block.0.weight" in tensors
        if is_original_controlnet and hasattr(model, "add_embedding"):
            return _converted_with_size_embedding(model, tensors)
        if model.config.get("add_control_noise_refiner") == "control_layers":
            # This design of ControlNet was published with layers that it does not run.
            tensors = {n: each for n, each in tensors.items() if not n.startswith(_IDLE_REFINER)}
        if self.kind not in (PartKind.VAE, PartKind.AUDIO_VAE):
            converted = _converted(model, tensors)
            # A converter passes over names that it does not know. Only its matrices are traced.
            if (lost := _kernel_count(tensors) - _kernel_count(converted)) > 0:
                raise ConversionError(f"the model has no place for {lost} of its convolutions")
            return converted
        tensors = _renamed(tensors, _EARLY_ATTENTION_NAMES)
        # Some converters of VAEs need the prefix, and others cannot have it.
        prefix = "audio_vae." if self.kind is PartKind.AUDIO_VAE else "vae."
        try:
            converted = _converted(model, tensors)
            if 2 * len(converted.keys() & targets) > len(targets):
                return converted
        except ConversionError:
            pass
        return _converted(model, {prefix + name: stored for name, stored in tensors.items()})

    def _in_transformers_terms(
        self, model: Any, tensors: Tensors, may_lack_projection: bool
    ) -> Tensors:
        if "positional_embedding" in tensors:
            tensors = dict(_from_open_clip(tensors))
            if self.prefix.startswith("cond_stage_model."):
                # Stable Diffusion 2 reads the last layer but one, and diffusers builds no more.
                unread = f".layers.{model.config.num_hidden_layers}."
                tensors = {name: stored for name, stored in tensors.items() if unread not in name}
        tensors = transformers_names(model, tensors)
        projection = model.state_dict().get("text_projection.weight")
        if may_lack_projection and projection is not None:
            identity = StoredTensor(tuple(projection.shape), partial(torch.eye, *projection.shape))
            tensors.setdefault("text_projection.weight", identity)
        return tensors


def parts_in(file: WeightsFile) -> list[FilePart]:
    """Returns the models in a file, with the text encoders in the order that pipelines have."""
    if not file.tensors:
        raise InputError(f"{file.name} holds no tensors. Check that it is the right file.")
    if is_adapter(file.tensors):
        return [FilePart(file, PartKind.LORA)]
    parts = []
    for kind, pattern in _PREFIXES.items():
        prefixes = {match[0] for name in file.tensors if (match := pattern.match(name))}
        in_order = sorted(prefixes, key=lambda prefix: (".clip_l." not in prefix, prefix))
        parts += [FilePart(file, kind, prefix) for prefix in in_order]
    if not parts:
        return [FilePart(file, _kind_of_unmarked(file.tensors))]
    rest = matrices_outside(file, parts)
    has_denoiser = parts[0].kind is PartKind.DENOISER
    if rest and not has_denoiser and _kind_of_unmarked(rest) is PartKind.DENOISER:
        is_nested = all(name.startswith(_NESTING) for name in rest)  # As in AuraFlow's files.
        parts.insert(0, FilePart(file, PartKind.DENOISER, _NESTING if is_nested else ""))
    return parts


def matrices_outside(file: WeightsFile, parts: Iterable[FilePart]) -> Tensors:
    """Returns a file's matrices and kernels that belong to none of these parts."""
    taken = {part.prefix + name for part in parts for name in part.tensors}
    return {
        name: stored
        for name, stored in file.tensors.items()
        if name not in taken and name.endswith("weight") and len(stored.shape) > 1
        if not _NOT_WEIGHTS.search(name.removeprefix(DENOISER_PREFIX))
    }


def with_denoiser_prefix(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a denoiser's tensors under the names that they have in a whole pipeline's file."""
    return {DENOISER_PREFIX + name: tensor for name, tensor in tensors.items()}


def _is_marked(name: str) -> bool:
    return any(pattern.match(name) for pattern in _PREFIXES.values())


def _kind_of_unmarked(tensors: Mapping[str, StoredTensor]) -> PartKind:
    """Tells a part that has no prefix by its names. One that is nothing else is a denoiser."""
    if all(map(_EMBEDDING_NAMES.fullmatch, tensors)):
        return PartKind.EMBEDDING
    if any(name.startswith(("ip_adapter.", "image_proj.")) for name in tensors):
        return PartKind.IP_ADAPTER
    if all(".motion_modules." in name for name in tensors):
        return PartKind.MOTION_MODULE
    if any(name.startswith(("controlnet_", "control_", "input_hint_block.")) for name in tensors):
        return PartKind.CONTROLNET
    if any(name.startswith("decoder.") and len(tensors[name].shape) > 3 for name in tensors):
        return PartKind.VAE
    if any(map(_TOKEN_TABLE.search, tensors)):
        return PartKind.TEXT_ENCODER
    return PartKind.DENOISER


def _converted(model: Any, tensors: Tensors) -> Tensors:
    try:
        return diffusers_names(model, tensors)
    except AttributeError as error:  # Some converters put None in place of a missing tensor.
        raise ConversionError("it lacks some of the model's tensors") from error


def _kernel_count(tensors: Tensors) -> int:
    return sum(name.endswith(".weight") and len(each.shape) > 3 for name, each in tensors.items())


def _converted_with_size_embedding(model: Any, tensors: Tensors) -> Tensors:
    """Converts an SDXL ControlNet, whose embedding of the size diffusers' converter forgets."""
    embedding = {name: each for name, each in tensors.items() if name.startswith("label_emb.")}
    rest = {name: each for name, each in tensors.items() if name not in embedding}
    layer, model.add_embedding = model.add_embedding, None
    try:
        return _converted(model, rest) | _renamed(embedding, _SIZE_EMBEDDING_NAMES)
    finally:
        model.add_embedding = layer


def _renamed(tensors: Tensors, rules: Mapping[str, str]) -> Tensors:
    renamed = {}
    for name, stored in tensors.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = stored
    return renamed


def _from_open_clip(tensors: Tensors) -> Iterator[tuple[str, StoredTensor]]:
    """Yields transformers' names. diffusers' own converter would read and copy the matrices."""
    for name, stored in _renamed(tensors, _OPEN_CLIP_NAMES).items():
        layer, is_stacked, kind = name.partition(".in_proj_")
        if is_stacked:
            width = stored.shape[0] // 3
            for index, letter in enumerate("qkv"):
                rows = slice(index * width, (index + 1) * width)
                yield f"{layer}.{letter}_proj.{kind}", stored.rows(rows)
        elif name == "text_projection":
            transposed = StoredTensor(stored.shape[::-1], partial(_transposed, stored))
            yield "text_projection.weight", transposed
        else:
            yield name, stored


def _transposed(stored: StoredTensor) -> torch.Tensor:
    return stored.values().T


def _unread(stored: StoredTensor) -> StoredTensor:
    """Returns a plain matrix without its values, which a converter might copy."""
    if stored.format or len(stored.shape) != 2:
        return stored
    return replace(stored, read=partial(torch.empty, stored.shape, device="meta"))
