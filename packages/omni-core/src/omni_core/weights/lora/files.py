"""Reads a LoRA file into memory, under the file's own names for layers."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omni_core.plugin.errors import InputError, summarize
from omni_core.weights.lora import keys, peft_config
from omni_core.weights.lora.factors import magnitude_of, weight_term
from omni_core.weights.lora.formats import lora_formats
from omni_core.weights.lora.peft_config import LayerConfig
from omni_core.weights.lora.terms import LoraTerm, Magnitude, Term

MAX_BYTES = 8 * 2**30
MAX_TENSORS = 20_000
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


class LayerChange(NamedTuple):
    """A LayerChange is one term that a file adds to a layer's weight, or to its bias."""

    key: str
    """A key of the file that holds the term, for messages."""
    layer: str
    is_bias: bool
    term: Term
    """A LoraTerm's tensors have the shapes that they have in the file."""
    magnitude: Magnitude | None = None


def read(file: Path, config_file: Path | None, allow_pickle: bool) -> list[LayerChange]:
    """Returns all the changes in a LoRA file, or refuses it. `config_file` is PEFT's."""
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"It is over {MAX_BYTES >> 30} GiB. Give a full checkpoint as the model.")
    config_text: str | bytes = ""
    if config_file is not None:
        with config_file.open("rb") as stream:
            # An empty file must be refused as damaged, and not be taken for an absent one.
            config_text = stream.read(peft_config.MAX_BYTES + 1) or b" "
    if file.suffix.lower() in _PICKLE_SUFFIXES:
        tensors = _unpickle(file, allow_pickle)
        return _changes(file, tensors, tensors.__getitem__, config_text)
    try:
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            metadata = opened.metadata() or {}
            _refuse_special_formats(metadata)
            config_text = config_text or _config_in_metadata(metadata, names)
            return _changes(file, names, opened.get_tensor, config_text)
    except (SafetensorError, NotImplementedError) as error:
        raise InputError(
            f"It is truncated or damaged ({error}). Download or copy it again."
        ) from error


def _refuse_special_formats(metadata: Mapping[str, str]) -> None:
    for lora_format in lora_formats():
        reason = lora_format.refusal(metadata) if lora_format.refusal else None
        if reason:
            raise InputError(reason)


def _config_in_metadata(metadata: Mapping[str, str], names: Collection[str]) -> str:
    """Returns PEFT's settings as diffusers saves them, or as a lone `alpha` implies them."""
    if metadata.get("lora_adapter_metadata"):
        return metadata["lora_adapter_metadata"]
    if "alpha" in metadata and not any(name.endswith(".alpha") for name in names):
        return json.dumps({"lora_alpha": metadata["alpha"]})
    return ""


def _unpickle(file: Path, allow_pickle: bool) -> dict[str, Tensor]:
    if not allow_pickle:
        raise InputError(
            "It is a pickle, which can run code when it is loaded. If you trust it, pass "
            "--allow-pickle (allow_pickle=True)."
        )
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        return {
            str(key): torch.as_tensor(value).detach().to_dense().cpu()
            for key, value in loaded.items()
        }
    except Exception as error:
        raise InputError(
            f"It is not a pickle of plain tensors ({summarize(error)}). Save it as safetensors."
        ) from error


def _changes(
    file: Path, names: Collection[str], load: Callable[[str], Tensor], config_text: str | bytes
) -> list[LayerChange]:
    if len(names) > MAX_TENSORS:
        raise InputError(f"It holds {len(names)} tensors. Give one with at most {MAX_TENSORS}.")
    configs = peft_config.parse(config_text) if config_text else {}
    layers = keys.group(names)
    is_from_peft = file.stem == "adapter_model" and min(layers).startswith("base_model.")
    if is_from_peft and not configs:
        raise InputError("Its alpha is in adapter_config.json. Put that file beside it.")
    changes = []
    for layer, layer_keys in layers.items():
        # The copy lets go of the mapped file, which its owner may overwrite.
        tensors = {role: _checked(key, role, load(key)).clone() for role, key in layer_keys.items()}
        changes += _layer_changes(layer, layer_keys, tensors, LayerConfig(configs, layer))
    return changes


def _checked(key: str, role: str, tensor: Tensor) -> Tensor:
    is_well_formed = tensor.numel() == 1 if role == "alpha" else tensor.is_floating_point()
    if not is_well_formed:
        raise InputError(f"{key} is {tensor.dtype} {list(tensor.shape)}. {keys.MERGE_REMEDY}")
    if role == "alpha":  # It is checked if it is used. A full LoKr's is not, and may be infinite.
        return tensor
    if tensor.numel() == 0 or not tensor.float().abs().max().isfinite():
        raise InputError(f"{key} is empty, or holds NaN or infinity. Use another copy or epoch.")
    return tensor


def _layer_changes(
    layer: str, layer_keys: Mapping[str, str], tensors: Mapping[str, Tensor], config: LayerConfig
) -> list[LayerChange]:
    """Returns the changes that one layer's tensors make. Both mappings are by role."""
    changes = []
    roles = tensors.keys() - keys.DIFFERENCES
    has_only_differences = not roles or (roles == {"alpha"} and len(tensors) > 1)
    if not has_only_differences:
        term = weight_term(layer, tensors, config)
        key = layer_keys[max(roles & keys.FACTORS)]
        magnitude = magnitude_of(layer, tensors, config)
        changes.append(LayerChange(key, layer, False, term, magnitude))
        if "up_bias" in tensors:
            bias = LoraTerm(term.gain, tensors["up_bias"])
            changes.append(LayerChange(layer_keys["up_bias"], layer, True, bias))
    for role in sorted(tensors.keys() & keys.DIFFERENCES):
        target = f"{layer}.modulation" if role == "diff_m" else layer
        difference = LoraTerm(1.0, tensors[role])
        changes.append(LayerChange(layer_keys[role], target, role == "diff_b", difference))
    return changes
