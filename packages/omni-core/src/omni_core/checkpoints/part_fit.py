"""Refuses a model that does not fit the pipeline it is given for, going by its configuration."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from omni_core.api import InputError
from omni_core.checkpoints.repository import read_json
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.vae.adapters import adapter_of

_LATENT_SHAPE_KEYS = ("latent_channels", "z_dim")
_LATENT_SPACE_KEYS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
_DENOISER_KEYS = (
    # What it reads from the VAE, and gives back.
    "in_channels",
    "out_channels",
    # What it reads from the encoders.
    "cross_attention_dim",
    "joint_attention_dim",
    "pooled_projection_dim",
    "encoder_hid_dim",
    "caption_channels",
    "cap_feat_dim",
    "text_dim",
    "text_embed_dim",
    "image_dim",
    "addition_embed_type",
    "projection_class_embeddings_input_dim",
)
_CONTROLNET_KEYS = (
    *(key for key in _DENOISER_KEYS if key != "out_channels"),
    # What it adds to the denoiser's hidden states.
    "block_out_channels",
    "layers_per_block",
    "dim",
)
_HEAD_KEYS = ("num_attention_heads", "attention_head_dim")
_ENCODER_KEYS = ("hidden_size", "d_model")
_TOLERANCE = 1e-3  # Configurations round the same constant differently.
_SHOWN_LENGTH = 40


def full_config(stored: StoredModel) -> dict[str, Any]:
    """Returns a diffusers model's configuration, with the defaults that its file leaves out."""
    parameters = inspect.signature(stored.model_class).parameters
    stated = stored.config or read_json(stored.folder / "config.json")
    config = {name: stated.get(name, each.default) for name, each in parameters.items()}
    if "out_channels" in config and config["out_channels"] is None:
        config["out_channels"] = config.get("in_channels")
    return config


def check_replacement(given: StoredModel, own: StoredModel, problem: str) -> None:
    """Refuses a model that reads or gives other tensors than the one that it replaces.

    `problem` is the message, with a `{}` for the cause.
    """
    if own.is_transformers:
        _check_encoder(given, own, problem)
    elif hasattr(own.model_class, "decode"):
        _check_vae(given, own, problem)
    else:
        _compare(full_config(given), full_config(own), _DENOISER_KEYS, problem)


def check_controlnet(controlnet: StoredModel, denoiser: StoredModel, problem: str) -> None:
    """Refuses a ControlNet that was made for another denoiser."""
    needed = full_config(denoiser)
    keys: tuple[str, ...] = _CONTROLNET_KEYS
    if "block_out_channels" in needed:
        needed["in_channels"] = needed["out_channels"]  # It never sees an inpainting UNet's mask.
    else:
        keys += _HEAD_KEYS
    # One that leaves a key empty does without that input.
    stated = {key: value for key, value in full_config(controlnet).items() if value is not None}
    _compare(stated, needed, keys, problem)


def _check_vae(given: StoredModel, own: StoredModel, problem: str) -> None:
    keys: tuple[str, ...] = _LATENT_SHAPE_KEYS
    if given.model_class is own.model_class:  # A tiny VAE scales the latents itself.
        keys += _LATENT_SPACE_KEYS
    _compare(full_config(given), full_config(own), keys, problem)
    scales = []
    for stored in (given, own):
        if (skeleton := stored.skeleton(torch.float32)) is None:
            return
        geometry = adapter_of(skeleton).geometry()
        scales.append({"scale in space": geometry.spatial, "scale in time": geometry.temporal})
    _compare(scales[0], scales[1], scales[0], problem)


def _check_encoder(given: StoredModel, own: StoredModel, problem: str) -> None:
    kind = str(read_json(given.folder / "config.json").get("model_type"))
    needed = own.model_class.config_class.from_pretrained(own.folder)
    # A whole CLIP holds a text encoder and an image encoder.
    if not needed.model_type.startswith((f"{kind}_text", f"{kind}_vision")):
        _compare({"model_type": kind}, {"model_type": needed.model_type}, ["model_type"], problem)
    stated = given.model_class.config_class.from_pretrained(given.folder)
    stated, needed = (config.get_text_config().to_dict() for config in (stated, needed))
    keys: tuple[str, ...] = _ENCODER_KEYS
    if own.model_class.__name__.endswith("WithProjection"):
        keys += ("projection_dim",)
    if stated.get("vocab_size", 0) < needed.get("vocab_size", 0):  # The tokenizer stays.
        keys += ("vocab_size",)
    _compare(stated, needed, keys, problem)


def _compare(
    stated: Mapping[str, Any], needed: Mapping[str, Any], keys: Iterable[str], problem: str
) -> None:
    for key in keys:
        if key in stated and key in needed and not _is_same(stated[key], needed[key]):
            cause = f"its {key} is {_shown(stated[key])}, and must be {_shown(needed[key])}"
            raise InputError(problem.replace("{}", cause))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, float) or isinstance(other, float):
        are_numbers = all(isinstance(value or 0, int | float) for value in (one, other))
        return are_numbers and math.isclose(one or 0, other or 0, rel_tol=_TOLERANCE)
    return bool(one == other)


def _shown(value: Any) -> str:
    text = str(list(value) if isinstance(value, tuple) else value)
    return text if len(text) <= _SHOWN_LENGTH else f"{text[:_SHOWN_LENGTH]}..."
