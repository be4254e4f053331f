"""Finds the pipeline that a single-file model belongs to, and which of its models the file has."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from omni_core.api import InputError, Notice
from omni_core.checkpoints.errors import HubError, MissingFileError, NoAccessError
from omni_core.checkpoints.file_parts import (
    TEXT_CONNECTOR,
    FilePart,
    PartKind,
    matrices_outside,
    parts_in,
    with_denoiser_prefix,
)
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.model_in_file import ModelInFile
from omni_core.checkpoints.prediction import stated_prediction
from omni_core.checkpoints.repository import Repository, read_json
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.checkpoints.weights_file import open_weights_file
from omni_core.config.settings import Settings
from omni_core.internals.single_file import InferredType, infer_type, known_type

log = logging.getLogger("omni_core")

DENOISER_NAMES = ("transformer", "unet", "prior", "decoder")
_EXPERTS = frozenset({"transformer", "transformer_2"})
_WIDTH_KEYS = ("hidden_size", "d_model")
_UNET_INPUT = "input_blocks.0.0.weight"
_XL_SIZE_EMBEDDING = "label_emb.0.0.weight"
_XL_REFINER_SIZES = 2560
_INPAINTING_CHANNELS = 9
_V2 = "v2"
_V2_AT_512 = "stabilityai/stable-diffusion-2-1-base"
# diffusers also knows these files, which are no pipeline's denoiser.
_OTHER_TYPES = ("animatediff", "autoencoder", "controlnet")


class SingleFile:
    """A SingleFile is a model that is given as one file, which has a denoiser and perhaps more.

    Its base is the pipeline that gives the configurations and the tokenizers.
    """

    def __init__(self, reference: str, settings: Settings, download: bool) -> None:
        """Reads the header, and refuses a file that is no model. It opens no base."""
        self.file = open_weights_file(reference, settings.revision, settings.allow_pickle, download)
        self._parts = parts_in(self.file)
        if self._parts[0].kind is not PartKind.DENOISER:
            raise self._parts[0].misplaced("a whole model")
        self._assigned: list[FilePart] = []
        self._inferred = _infer(self._parts[0])
        self._is_base_given = settings.base_model is not None
        self.base = settings.base_model or self._default_base()

    def open_base(self, read: Callable[[Repository], None]) -> None:
        """Has `read` open the base."""

        def read_classic(repository: Repository) -> None:
            is_classic = repository.has("model_index.json")
            if not is_classic and repository.has("modular_model_index.json"):
                raise InputError(
                    f"{self.base} is a modular pipeline, which cannot be a file's base. Give it as "
                    f"the model, with --component transformer={self.file.name}."
                )
            read(repository)

        try:
            open_model(self.base, None, read_classic)
        except (HubError, NoAccessError) as error:
            raise type(error)(
                f"{self.file.name} needs the configuration and tokenizers of {self.base}. {error} "
                "Or give a copy of that pipeline, as a folder or an id, with --base-model."
            ) from error

    def models_for(
        self, own: Mapping[str, StoredModel], elsewhere: Collection[str]
    ) -> dict[str, ModelInFile]:
        """Returns the base's models that the file has, but for those that come from `elsewhere`."""
        remedy = "If it was made from another model, give that one's pipeline with --base-model"
        if self._inferred and self._inferred.repository != self.base:
            remedy += f". It looks like {self._inferred.repository}"
        else:
            remedy += ". If not, it is incomplete, or in a layout that diffusers cannot convert"
        assigned = assign_parts(self._parts, own)
        if _EXPERTS.issubset(own):
            assigned[self._expert(elsewhere)] = assigned.pop("transformer")
        self._assigned = list(assigned.values())
        return {
            name: ModelInFile.in_place_of(
                name,
                own[name],
                part,
                f"{self.file.name} does not fit the {name} of {self.base}: {{}}. {remedy}.",
            )
            for name, part in assigned.items()
            if name not in elsewhere
        }

    def check_lacking(self, lacking: Collection[str], in_base: Collection[str]) -> None:
        """Refuses to go without some models, unless the user named a base that has their weights.

        A base that omni chose is never asked for weights, which may be tens of gigabytes.
        """
        missing = [name for name in lacking if not self._is_base_given or name not in in_base]
        if not missing:
            return
        flags = " ".join(f"--component {name}=SOURCE" for name in missing)
        lacks = f"{self.file.name} has no {' and no '.join(missing)}"
        remedy = f"Give {flags}, where a source is a file, a folder or an id"
        if self._is_base_given:
            raise MissingFileError(f"{lacks}, and {self.base} has no weights for that. {remedy}.")
        raise InputError(
            f"{lacks}. {remedy}. Or take what it lacks from a whole pipeline, as with "
            f"--base-model {self.base}."
        )

    def check_noise_schedule(self, index: Mapping[str, Any]) -> None:
        """Refuses a model with a continuous noise schedule, on a base that has a discrete one."""
        is_continuous = any(
            name.startswith(("edm_vpred.", "edm_mean")) for name in self.file.tensors
        )
        if is_continuous and "EDM" not in str(index.get("scheduler")):
            raise InputError(
                f"{self.file.name} was trained on EDM's noise schedule, and {self.base} has "
                "another. Give --base-model a pipeline with the EDM scheduler that its makers name."
            )

    def notices(self) -> list[Notice]:
        """Says that the base is a guess, if a model with the same header would need another.

        Clients of a server read these, so they do not name the file.
        """
        if self._is_base_given or self._inferred is None:
            return []
        if self._inferred.name == _V2 and stated_prediction(self.file) is None:
            others = f"The version for 512 pixels, {_V2_AT_512}, gives only noise that way."
        elif _UNET_INPUT not in self._parts[0].tensors:
            others = "A distilled, editing or later version may have the same tensors."
        else:
            return []
        message = (
            f"The model's file does not say which version it is, so it runs as {self.base}. "
            f"{others} Confirm or correct this with --base-model."
        )
        return [Notice(code="assumed_base", message=message)]

    def warn_of_unused(self) -> None:
        """Logs which of the file's weights are not used."""
        name = self.file.name
        if any(tensor.startswith("model_ema.diffusion_model") for tensor in self.file.tensors):
            log.warning("%s also has EMA weights, which are not used.", name)
        if any(TEXT_CONNECTOR in tensor for tensor in self.file.tensors):
            log.warning("The connectors and the vocoder in %s cannot be converted or used.", name)
        if unused := matrices_outside(self.file, self._assigned):
            groups = ", ".join(sorted({".".join(each.split(".")[:2]) for each in unused}))
            log.warning("These weights of %s are not used with %s: %.500s", name, self.base, groups)

    def _expert(self, elsewhere: Collection[str]) -> str:
        """Returns which of a base's two denoisers the file is, which its header cannot tell."""
        if _EXPERTS.isdisjoint(elsewhere):
            raise InputError(
                f"{self.base} has two denoisers, and {self.file.name} could be either. Give the "
                "other one too: --component transformer=SOURCE for high noise, or --component "
                "transformer_2=SOURCE for low noise."
            )
        return "transformer" if "transformer_2" in elsewhere else "transformer_2"

    def _default_base(self) -> str:
        if self._inferred is None:
            raise InputError(
                f"diffusers cannot tell from its tensors which model {self.file.name} is. If it is "
                "a denoiser, give the pipeline that it was made from with --base-model. If it is "
                "another part, give it with a model, as --component NAME=FILE."
            )
        if self._inferred.name == _V2 and stated_prediction(self.file) == "epsilon":
            return _V2_AT_512
        return self._inferred.repository


def assign_parts(parts: list[FilePart], own: Mapping[str, StoredModel]) -> dict[str, FilePart]:
    """Returns a file's parts, by which of a pipeline's models each is for."""
    names_by_kind = {
        PartKind.DENOISER: [name for name in DENOISER_NAMES if name in own][:1],
        PartKind.VAE: [name for name in own if name == "vae"],
        PartKind.AUDIO_VAE: [name for name in own if name == "audio_vae"],
        PartKind.TEXT_ENCODER: sorted(name for name in own if name.startswith("text_encoder")),
    }
    assigned: dict[str, FilePart] = {}
    for part in parts:
        names = [name for name in names_by_kind.get(part.kind, ()) if name not in assigned]
        if part.kind is PartKind.TEXT_ENCODER:
            names = [name for name in names if _is_clip(own[name]) == part.is_clip]
            names = [name for name in names if _width(own[name]) == part.width] or names
        if names:
            assigned[names[0]] = part
    return assigned


def _is_clip(stored: StoredModel) -> bool:
    return bool(stored.model_class.__name__.startswith("CLIP"))


def _width(stored: StoredModel) -> int | None:
    config = read_json(stored.folder / "config.json")
    config = config.get("text_config") or config
    return next((config[key] for key in _WIDTH_KEYS if key in config), None)


def _infer(denoiser: FilePart) -> InferredType | None:
    """Asks diffusers what a file is, and corrects the answers that are known to be wrong."""

    def shapes(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {name: torch.empty(each.shape, device="meta") for name, each in tensors.items()}

    own = shapes(denoiser.tensors)
    others = {
        name: tensor
        for name, tensor in shapes(denoiser.file.tensors).items()
        if name.startswith(("edm_", "conditioner.", "vae."))
    }
    # It knows some denoisers only with the prefix, and some only without.
    for tensors in (with_denoiser_prefix(own), own):
        inferred = infer_type(tensors | others)
        if inferred and inferred.name != "v1":
            break
    is_xl = own.keys() >= {_UNET_INPUT, _XL_SIZE_EMBEDDING}
    if is_xl and inferred and inferred.name in ("v1", "inpainting"):
        # It knows SDXL only by its text encoders, which a file need not have.
        if own[_UNET_INPUT].shape[1] == _INPAINTING_CHANNELS:
            return known_type("xl_inpaint")
        is_refiner = own[_XL_SIZE_EMBEDDING].shape[-1] == _XL_REFINER_SIZES
        return known_type("xl_refiner" if is_refiner else "xl_base")
    if "audio_patchify_proj.weight" in own:  # It takes LTX-2 for the first LTX-Video.
        return known_type("ltx2-dev")
    if inferred is None or inferred.name.startswith(_OTHER_TYPES):
        return None
    return None if inferred.name == "v1" and _UNET_INPUT not in own else inferred
