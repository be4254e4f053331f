"""Reads a LoRA file into memory, under the file's own names for layers."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omni_core.plugin.errors import InputError, summarize
from omni_core.weights.lora import keys, peft_config
from omni_core.weights.lora.edit import LoraTerm
from omni_core.weights.lora.formats import lora_formats

MAX_BYTES = 8 * 2**30
MAX_TENSORS = 20_000
MAX_GAIN = 1e6
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


class LayerChange(NamedTuple):
    """A LayerChange is one term that a file adds to a layer's weight, or to its bias."""

    key: str
    """A key of the file that holds the term, for messages."""
    layer: str
    is_bias: bool
    term: LoraTerm
    """Its tensors have the shapes that they have in the file."""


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
        terms = _low_rank_terms(layer, tensors, configs)
        terms |= {
            role: LoraTerm(1.0, tensors[role]) for role in tensors if role in keys.DIFFERENCES
        }
        for role, term in terms.items():
            target = f"{layer}.modulation" if role == "diff_m" else layer
            is_bias = role in ("diff_b", "up_bias")
            changes.append(LayerChange(layer_keys[role], target, is_bias, term))
    return changes


def _checked(key: str, role: str, tensor: Tensor) -> Tensor:
    is_well_formed = tensor.numel() == 1 if role == "alpha" else tensor.is_floating_point()
    if not is_well_formed:
        raise InputError(f"{key} is {tensor.dtype} {list(tensor.shape)}. {keys.MERGE_REMEDY}")
    if tensor.numel() == 0 or not tensor.float().abs().max().isfinite():
        raise InputError(f"{key} is empty, or holds NaN or infinity. Use another copy or epoch.")
    return tensor


def _low_rank_terms(
    layer: str, tensors: Mapping[str, Tensor], configs: Mapping[str, Mapping[str, Any]]
) -> dict[str, LoraTerm]:
    """Returns the terms of a layer's pair of factors and of their bias, by their tensors' role."""
    roles = tensors.keys() - keys.DIFFERENCES
    has_only_differences = not roles or (roles == {"alpha"} and len(tensors) > 1)
    if has_only_differences:
        return {}
    factors = roles - {"alpha", "up_bias"}
    if factors not in ({"down", "up"}, {"embedding_down", "embedding_up"}):
        raise InputError(f"{layer} has {keys.a_few(roles)}, but no pair of factors. Save it again.")
    down_role, up_role = sorted(factors)
    down, up = tensors[down_role], tensors[up_role]
    if min(down.dim(), up.dim()) < 2 or not up.shape[1] == up.shape[1:].numel() == len(down):
        raise InputError(
            f"The factors of {layer}, {list(up.shape)} and {list(down.shape)}, do not multiply. "
            "Save it again."
        )
    rank = len(down)
    if "alpha" in tensors:
        gain = float(tensors["alpha"]) / rank
    else:
        gain = peft_config.gain(configs, layer, rank)
    if not abs(gain) <= MAX_GAIN:  # Written so that NaN is refused too.
        raise InputError(f"The alpha of {layer} is {gain:g} times its rank. Save it again.")
    if up_role == "embedding_up":
        up, down = down.flatten(1).T, up.flatten(1).T
    terms = {up_role: LoraTerm(gain, up, down)}
    if "up_bias" in tensors:
        terms["up_bias"] = LoraTerm(gain, tensors["up_bias"])
    return terms
