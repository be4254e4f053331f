"""Splits the keys of a LoRA file, in any trainer's format, into a layer and a tensor's role."""

import re
from collections.abc import Iterable

from omni_core.plugin import InputError

DIFFERENCES = frozenset({"diff", "diff_b", "diff_m"})
"""The roles of tensors that are added whole: to a weight, a bias or a modulation table."""
_LYCORIS_FACTORS = (
    *("hada_w1_a", "hada_w1_b", "hada_t1", "hada_w2_a", "hada_w2_b", "hada_t2"),
    *("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
)
FACTORS = frozenset({"down", "mid", "up", "embedding_down", "embedding_up", *_LYCORIS_FACTORS})
"""The roles of tensors that are multiplied together."""
MERGE_REMEDY = (
    "Give a LoRA, DoRA, LoHa or LoKr, or merge this one into the model with the tool that trained "
    "it."
)

_SUFFIX_OF_ROLE = {
    "down": r"[._]lora(_A(\.[\w-]+)?|_down|(_linear_layer)?\.down)\.weight|\.lora_A",
    "up": r"[._]lora(_B(\.[\w-]+)?|_up|(_linear_layer)?\.up)\.weight|\.lora_B",
    "up_bias": r"\.lora_(B(\.[\w-]+)?|up)\.bias",
    "embedding_down": r"\.lora_embedding_A(\.[\w-]+)?",
    "embedding_up": r"\.lora_embedding_B(\.[\w-]+)?",
    "mid": r"\.lora_mid\.weight",
    "magnitude": r"\.lora_magnitude_vector(\.[\w-]+)?(\.weight)?",
    "diff": r"\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    **{role: rf"\.{role}" for role in ("alpha", "dora_scale", "diff_m")},
    **{role: rf"\.{role}(\.default)?" for role in _LYCORIS_FACTORS},
}
_SUFFIX = re.compile("|".join(f"(?P<{role}>{end})$" for role, end in _SUFFIX_OF_ROLE.items()))
_UNSUPPORTED_METHODS = {
    "OFT": "oft_",
    "whole weights (modules_to_save, set_weight)": "modules_to_save|set_weight",
}
_NAMES_SHOWN = 3
_CHARACTERS_SHOWN = 200


def a_few(names: Iterable[str]) -> str:
    """Returns the first few of some names, for a message."""
    return ", ".join(name[:_CHARACTERS_SHOWN] for name in sorted(names)[:_NAMES_SHOWN])


def group(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """Returns a file's keys by layer and then by role, or refuses a file of any other kind."""
    layers: dict[str, dict[str, str]] = {}
    unknown_keys = []
    for key in keys:
        match = _SUFFIX.search(key)
        if match is None:
            unknown_keys.append(key)
            continue
        layer_keys = layers.setdefault(key[: match.start()], {})
        first_key = layer_keys.setdefault(str(match.lastgroup), key)
        if first_key != key:
            raise InputError(f"It holds both {first_key} and {key}. Save one adapter to a file.")
    has_weights = any(layer_keys.keys() - {"alpha"} for layer_keys in layers.values())
    if unknown_keys or not has_weights:
        raise _refusal(unknown_keys, has_weights)
    return layers


def _refusal(unknown_keys: list[str], has_weights: bool) -> InputError:
    for method, pattern in _UNSUPPORTED_METHODS.items():
        for key in unknown_keys:
            if re.search(pattern, key):
                return InputError(f"It uses {method}, as in {a_few([key])}. {MERGE_REMEDY}")
    if has_weights:
        return InputError(
            f"{len(unknown_keys)} of its tensors are neither LoRA factors nor differences, such as "
            f"{a_few(unknown_keys)}. {MERGE_REMEDY}"
        )
    content = "no weights"
    if unknown_keys:
        content = f"{len(unknown_keys)} tensors, such as {a_few(unknown_keys)}"
    return InputError(f"It holds {content}. Give a LoRA here, and a full checkpoint as the model.")
