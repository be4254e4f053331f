"""Reads the plans for tensor parallelism that diffusers' and transformers' models carry."""

from collections.abc import Mapping
from typing import Any

_PACKED_STYLES = {
    "PackedColwiseParallel": ("colwise", "_tp_packed_col_blocks"),
    "PackedRowwiseParallel": ("rowwise", "_tp_packed_row_blocks"),
}


def library_plan(model: object) -> Mapping[str, Any]:
    """Returns a model's style for each pattern of layer paths, in which "*" is any one name.

    transformers merges its configuration's `base_model_tp_plan`, and its parts' plans, into this.
    """
    return getattr(model, "_tp_plan", None) or {}


def read_style(style: Any, layer: object) -> tuple[str, tuple[int, ...]]:
    """Returns a style's name, and the proportions of the projections that its layer packs."""
    packed = _PACKED_STYLES.get(type(style).__name__)
    if packed is None:
        return str(style), (1,)
    name, attribute = packed
    return name, tuple(style.blocks or getattr(layer, attribute))


def copy_packing(original: object, replacement: object) -> None:
    """Gives a layer's replacement the proportions that `read_style` would read from the layer."""
    for _, attribute in _PACKED_STYLES.values():
        if hasattr(original, attribute):
            setattr(replacement, attribute, getattr(original, attribute))
