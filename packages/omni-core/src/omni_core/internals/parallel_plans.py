"""Reads the plans for context parallelism that diffusers' transformers declare."""

from collections.abc import Mapping
from typing import Any


def context_parallel_plan(model: object) -> Mapping[str, Any]:
    """Returns where the model says to split and gather its tokens, by the path of a module."""
    return getattr(model, "_cp_plan", None) or {}
