"""Reads an adapter into memory, under the file's own names for layers."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omni_core.families.minimax_h3 import fasth3
from omni_core.plugin.errors import InputError, summarize
from omni_core.weights.lora import keys, peft_config
from omni_core.weights.lora.edit import Term

MAX_BYTES = 8 * 2**30
MAX_TENSORS = 20_000
MAX_GAIN = 1e6
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_DAMAGED = "It is truncated or damaged ({}). Download or copy it again."


class Change(NamedTuple):
    key: str
    layer: str
    bias: bool
    term: Term  # Its tensors have the shapes that they have in the file.


def read(file: Path, config: Path | None, allow_pickle: bool) -> list[Change]:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"It is over {MAX_BYTES >> 30} GiB. Give a full checkpoint as the model.")
    settings: str | bytes = ""
    if config:
        with config.open("rb") as stream:
            settings = stream.read(peft_config.MAX_BYTES + 1) or b" "
    if file.suffix.lower() in _PICKLES:
        tensors = _unpickle(file, allow_pickle)
        return _changes(file, tensors, tensors.__getitem__, settings)
    try:
        with safe_open(file, "pt") as opened:
            names, metadata = opened.keys(), opened.metadata() or {}
            if fasth3.is_fasth3(metadata):
                raise InputError(fasth3.NOT_A_LORA)
            settings = settings or metadata.get("lora_adapter_metadata", "")
            if "alpha" in metadata and not any(name.endswith(".alpha") for name in names):
                settings = settings or json.dumps({"lora_alpha": metadata["alpha"]})
            return _changes(file, names, opened.get_tensor, settings)
    except (SafetensorError, NotImplementedError) as error:
        raise InputError(_DAMAGED.format(error)) from error


def _unpickle(file: Path, allowed: bool) -> dict[str, Tensor]:
    if not allowed:
        raise InputError(
            "It is a pickle, which can run code when it is loaded. If you trust it, pass "
            "--allow-pickle (allow_pickle=True)."
        )
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        return {str(k): torch.as_tensor(v).detach().to_dense().cpu() for k, v in loaded.items()}
    except Exception as error:
        raise InputError(
            f"It is not a pickle of plain tensors ({summarize(error)}). Save it as safetensors."
        ) from error


def _changes(
    file: Path, names: Collection[str], load: Callable[[str], Tensor], settings: str | bytes
) -> list[Change]:
    if len(names) > MAX_TENSORS:
        raise InputError(f"It holds {len(names)} tensors. Give one with at most {MAX_TENSORS}.")
    configs = peft_config.parse(settings) if settings else {}
    layers = keys.group(names)
    from_peft = file.stem == "adapter_model" and min(layers).startswith("base_model.")
    if from_peft and not configs:
        raise InputError("Its alpha is in adapter_config.json. Put that file beside it.")
    changes = []
    for layer, parts in layers.items():
        # The copy lets go of the mapped file, which its owner may overwrite.
        tensors = {part: _checked(key, part, load(key)).clone() for part, key in parts.items()}
        terms = _low_rank(layer, tensors, configs)
        terms |= {part: Term(1.0, tensors[part]) for part in parts if part.startswith("diff")}
        for part, term in terms.items():
            name = f"{layer}.modulation" if part == "diff_m" else layer
            changes.append(Change(parts[part], name, part in ("diff_b", "up_bias"), term))
    return changes


def _checked(key: str, part: str, tensor: Tensor) -> Tensor:
    if not (tensor.numel() == 1 if part == "alpha" else tensor.is_floating_point()):
        raise InputError(f"{key} is {tensor.dtype} {list(tensor.shape)}. {keys.MERGE}")
    if not tensor.numel() or not tensor.float().abs().max().isfinite():
        raise InputError(f"{key} is empty, or holds NaN or infinity. Use another copy or epoch.")
    return tensor


def _low_rank(layer: str, tensors: Mapping[str, Tensor], configs: Any) -> dict[str, Term]:
    parts = {part for part in tensors if not part.startswith("diff")}
    factors = parts - {"alpha", "up_bias"}
    if not parts or (parts == {"alpha"} and len(tensors) > 1):
        return {}
    if factors not in ({"down", "up"}, {"embedding_down", "embedding_up"}):
        raise InputError(f"{layer} has {keys.some(parts)}, but no pair of factors. Save it again.")
    down_part, up_part = sorted(factors)
    down, up = tensors[down_part], tensors[up_part]
    if min(down.dim(), up.dim()) < 2 or not up.shape[1] == up.shape[1:].numel() == len(down):
        raise InputError(
            f"The factors of {layer}, {list(up.shape)} and {list(down.shape)}, do not multiply. "
            "Save it again."
        )
    if "alpha" in tensors:
        gain = float(tensors["alpha"]) / len(down)
    else:
        gain = peft_config.gain(configs, layer, len(down))
    if not abs(gain) <= MAX_GAIN:
        raise InputError(f"The alpha of {layer} is {gain:g} times its rank. Save it again.")
    if up_part == "embedding_up":
        up, down = down.flatten(1).T, up.flatten(1).T
    bias = {"up_bias": Term(gain, tensors["up_bias"])} if "up_bias" in tensors else {}
    return {up_part: Term(gain, up, down)} | bias
