"""Lets `clip_skip` work in the pipelines that look for CLIP's last norm where it used to be."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from omni_core.internals.torch_modules import unwrapped


@contextmanager
def supporting_clip_skip(pipeline: Any) -> Iterator[None]:
    """Gives a CLIPTextModel the `text_model` that it had before transformers flattened it.

    It lasts only for the block, since diffusers' loaders tell the two layouts apart by that name.
    """
    encoder = getattr(pipeline, "text_encoder", None)
    model: Any = None if encoder is None else unwrapped(encoder)
    if type(model).__name__ != "CLIPTextModel" or hasattr(model, "text_model"):
        yield
        return
    model.text_model = SimpleNamespace(final_layer_norm=model.final_layer_norm)
    try:
        yield
    finally:
        del model.text_model
