"""Splits a key of any format into the layer that it names and the part that it holds."""

import re
from collections.abc import Iterable

from omni_core.plugin import InputError

_PARTS = {
    "down": r"[._]lora(_A(\.[\w-]+)?|_down|(_linear_layer)?\.down)\.weight|\.lora_A",
    "up": r"[._]lora(_B(\.[\w-]+)?|_up|(_linear_layer)?\.up)\.weight|\.lora_B",
    "up_bias": r"\.lora_(B(\.[\w-]+)?|up)\.bias",
    "embedding_down": r"\.lora_embedding_A(\.[\w-]+)?",
    "embedding_up": r"\.lora_embedding_B(\.[\w-]+)?",
    **{part: rf"\.{part}" for part in ("alpha", "diff", "diff_b", "diff_m")},
}
_SUFFIX = re.compile("|".join(f"(?P<{part}>{suffix})$" for part, suffix in _PARTS.items()))
_VARIANTS = {
    "DoRA": "dora_scale|lora_magnitude_vector",
    "LoHa": "hada_[wt]",
    "LoKr": "lokr_",
    "OFT": "oft_",
    "Tucker factors (lora_mid)": "lora_mid",
    "whole weights (modules_to_save, set_weight)": "modules_to_save|set_weight",
}
MERGE = "Give a plain LoRA, or merge this one into the model with the tool that trained it."


def split(key: str) -> tuple[str, str] | None:
    match = _SUFFIX.search(key)
    return (key[: match.start()], str(match.lastgroup)) if match else None


def some(names: Iterable[str]) -> str:
    return ", ".join(name[:200] for name in sorted(names)[:3])


def group(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """Layer -> part -> key."""
    layers: dict[str, dict[str, str]] = {}
    strays = []
    for key in keys:
        if not (found := split(key)):
            strays.append(key)
        elif (other := layers.setdefault(found[0], {}).setdefault(found[1], key)) != key:
            raise InputError(f"It holds both {other} and {key}. Save one adapter to a file.")
    for variant, pattern in _VARIANTS.items():
        if marked := [key for key in strays if re.search(pattern, key)]:
            raise InputError(f"It uses {variant}, as in {some(marked[:1])}. {MERGE}")
    if not any(parts.keys() - {"alpha"} for parts in layers.values()):
        held = f"{len(strays)} tensors, such as {some(strays)}" if strays else "no weights"
        raise InputError(f"It holds {held}. Give a LoRA here, and a full checkpoint as the model.")
    if strays:
        raise InputError(
            f"{len(strays)} of its tensors are neither LoRA factors nor differences, such as "
            f"{some(strays)}. {MERGE}"
        )
    return layers
