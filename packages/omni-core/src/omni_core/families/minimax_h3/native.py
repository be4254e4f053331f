"""Loads the makers' own files into diffusers' classes. None of the snapshot's code is run."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.repository import Repository, read_json
from omni_core.checkpoints.weights import available_weights, choose_weights
from omni_core.config.settings import Settings

_TRANSFORMER_KEYS = {
    "token_refiner_num_layers": "num_refiner_layers",
    "ffn_hidden_size": "ffn_dim",
    "latents_dim": "in_channels",
    "audio_latents_dim": "audio_in_channels",
    "timestep_input_dim": "freq_dim",
    "time_embed_hidden_size": "time_embed_hidden_dim",
    "rope_inv_freq_len": "rope_freq_dim",
}
_DERIVED_KEYS = ("adaln_out_features", "final_adaln_out_features")
_VAE_TENSOR_NAMES = {
    r"^encoder\.down\.(\d+)\.block\.": r"encoder.down_blocks.\1.resnets.",
    r"^encoder\.down\.(\d+)\.downsample\.": r"encoder.down_blocks.\1.downsamplers.0.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"\.x_embedder\.": ".proj_in.",
    r"\.to_out\.": ".to_out.0.",
    r"\.ff\.w1\.": ".ff.net.0.proj.",
    r"\.ff\.w2\.": ".ff.net.2.",
}


def describe(name: str, home: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the folder of a component's weights, and its configuration in diffusers' terms."""
    config = read_json(home / "config.json")
    try:
        if name == "vae":
            return home / "source", _vae_config(config, read_json(home / "source/config.json"))
        if name == "audio_vae":
            arguments = read_json(home / "metadata.json")["metadata"]["kwargs"]
            return home, _audio_vae_config(config, arguments)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"The configuration in {home} is not MiniMax-H3's ({error!r}). Download it again."
        ) from error
    keys = (key for key in config if not key.startswith("_") and key not in _DERIVED_KEYS)
    return home, {_TRANSFORMER_KEYS.get(key, key): config[key] for key in keys}


def _vae_config(wrapper: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    decoder = config["vit_decoder_kwargs"]
    return {
        "latent_channels": config["z_channels"],
        "block_out_channels": [config["ch"] * factor for factor in config["ch_mult"]],
        "layers_per_block": config["num_res_blocks"],
        "spatial_downsample_factors": config["space_down"],
        "temporal_downsample_factors": config["time_down"],
        "spatial_padding_mode": config["padding_mode"],
        "decoder_num_layers": decoder["num_layers"],
        "decoder_num_attention_heads": decoder["heads"],
        "decoder_attention_head_dim": decoder["dim_head"],
        "decoder_rope_theta": decoder["rope_theta"],
        "decoder_rope_dim_ratio": decoder["rope_dim_ratio"],
        "clip_length": wrapper["vae_clip_length"],
        "token_drop": wrapper["vae_token_drop"],
        **{key: wrapper[key] for key in ("latents_mean", "latents_std")},
    }


def _audio_vae_config(wrapper: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    unchanged = ("encoder_dim", "encoder_rates", "latent_dim", "decoder_dim", "decoder_rates")
    return {
        # For a key that is left out, diffusers' default is the released model's.
        **{key: config[key] for key in unchanged if config.get(key)},
        "latent_channels": config["vae_latent_channels"],
        "decoder_kernel_sizes": [2 * rate - rate % 2 for rate in config["decoder_rates"]],
        "sampling_rate": config["sample_rate"],
        **{key: wrapper[key] for key in ("latents_mean", "latents_std")},
    }


def weight_files(repository: Repository, subfolder: str, settings: Settings) -> list[str]:
    """Returns a component's safetensors. `fill` reads every shard, so they need no index."""
    if available_weights(repository, subfolder):
        names = choose_weights(repository, subfolder, settings).file_names()
    else:
        stems = ("model", "diffusion_pytorch_model")
        names = [name for name in repository.files(subfolder) if Path(name).name.startswith(stems)]
    names = [name for name in names if name.endswith(".safetensors")]
    if not names:
        where = repository.describe(subfolder)
        raise MissingFileError(f"{where} has no safetensors. Download or copy it again.")
    return names


def fill(
    name: str, skeleton: Any, files: list[Path], home: Path, converts: bool = True
) -> nn.Module:
    """Loads a component's native weights into its skeleton, and returns it.

    Tensors that need no new order or dtype stay mapped from their files. Without `converts`, the
    files have diffusers' names already.
    """
    from diffusers.loaders.single_file_utils import (
        convert_minimax_h3_transformer_checkpoint_to_diffusers as convert,
    )

    expected = skeleton.state_dict()
    state: dict[str, Tensor] = {}
    try:
        for file in files:
            tensors = load_file(file)
            if not converts:
                tensors.pop("rope.inv_freq", None)  # The model computes it.
            elif name == "vae":
                tensors = dict(_vae_tensors(tensors, skeleton.config.decoder_num_attention_heads))
            elif name != "audio_vae":
                tensors = convert(tensors, skeleton.config, qkv_layout="interleaved")
            for key, tensor in tensors.items():
                state[key] = tensor.to(expected.get(key, tensor).dtype).contiguous()
        unmatched = state.keys() ^ expected.keys()
        if unmatched:
            raise ValueError(
                f"{len(unmatched)} tensors are missing or unknown, such as {min(unmatched)}"
            )
        skeleton.load_state_dict(state, assign=True)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The weights in {home} do not fit its configuration ({error!s:.300}). Download them "
            "again."
        ) from error
    model: nn.Module = skeleton
    return model


def _vae_tensors(tensors: Mapping[str, Tensor], heads: int) -> Iterator[tuple[str, Tensor]]:
    """Yields the video VAE's tensors with diffusers' names and layouts."""
    for key, tensor in tensors.items():
        if ".ff.w1." in key:  # The gate comes first here, and last in diffusers.
            tensor = torch.cat(tensor.chunk(2)[::-1])
        for pattern, replacement in _VAE_TENSOR_NAMES.items():
            key = re.sub(pattern, replacement, key)
        if ".to_qkv." in key:  # Each head's query, key and value lie together.
            projections = tensor.unflatten(0, (heads, 3, -1)).unbind(1)
            for letter, rows in zip("qkv", projections, strict=True):
                yield key.replace("to_qkv", f"to_{letter}"), rows.flatten(0, 1)
        elif key != "decoder.mask_token":  # Only training reads it.
            yield key, tensor
