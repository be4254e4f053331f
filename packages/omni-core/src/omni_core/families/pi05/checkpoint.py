"""Loads Pi0.5, from LeRobot's layout or transformers', with its robot's statistics."""

import json
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.errors import HubError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_stated_quantization,
    explaining_failures,
    find_weights,
    load_weights,
)
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import Weights
from omni_core.config.settings import Settings

_BACKBONE = "google/paligemma-3b-pt-224"
# LeRobot's ways to normalise, and the statistics of each. All but the first are ranges.
_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
    "MIN_MAX": ("min", "max"),
}
_FEATURES = {"state": ("observation.state", "STATE"), "actions": ("action", "ACTION")}
_STEPS = {
    *("rename_observations_processor", "to_batch_processor", "device_processor"),
    *("normalizer_processor", "unnormalizer_processor", "tokenizer_processor"),
    "pi05_prepare_state_tokenizer_processor_step",
}
_UNSUPPORTED = ("use_visual_memory", "use_proprioceptive_memory", "use_relative_actions")


def check_policy(repository: Repository, settings: Settings) -> Weights:
    """Refuses what needs no weights to know, and returns the weights to download."""
    stated = repository.read_json("config.json")
    if "pi05" not in (stated.get("type"), stated.get("model_type")):
        raise InputError(f"{repository.name!r} is not a Pi0.5 model. Give one: lerobot/pi05_base.")
    check_stated_quantization(repository)
    repository.download_metadata()
    with explaining_failures(repository.name):
        _check_variant(repository.name, stated, _config(stated).vlm_config.vision_config.image_size)
        for _, step in _steps(repository.folder):
            if statistics := step.get("state_file"):
                repository.path(statistics)
    return find_weights(repository, settings)


def _config(stated: dict[str, Any]) -> Any:
    import transformers

    stock: Any = transformers
    if not hasattr(stock, "PI05Config"):
        raise InputError("Pi0.5 needs a newer transformers. Install 5.25 or later.")
    return stock.PI05Config.from_dict(stated | {"model_type": "pi05"})


def _download(repository: Repository, settings: Settings) -> tuple[Path, Path]:
    """Returns the folders of the model and of its processor."""
    weights = check_policy(repository, settings)
    processor = _download_processor(repository)
    weights.download()
    return repository.folder, processor


class Policy:
    def __init__(self, name: str, settings: Settings) -> None:
        import transformers

        stock: Any = transformers
        if not find_spec("torchvision"):
            raise InputError("Pi0.5 needs torchvision. Install `omni-core[vision]`.")
        download = partial(_download, settings=settings)
        folder, processor_folder = open_model(name, settings.revision, download)
        with explaining_failures(name):
            stated = json.loads((folder / "config.json").read_bytes())
            config = _config(stated)
            self._side: int = config.vlm_config.vision_config.image_size
            steps = dict(_steps(folder))
            self._is_lerobot = bool(steps) or "model_type" not in stated
            self._is_early = _tuned_before_0_5(folder, stated)
            self.processor = stock.PI05Processor.from_pretrained(processor_folder)
            for feature, kind in (("state", "normalizer"), ("actions", "unnormalizer")):
                _add_statistics(self.processor, feature, folder, steps.get(f"{kind}_processor"))
            inputs = stated.get("input_features") or {}
            self.cameras = [key for key, own in inputs.items() if own["type"] == "VISUAL"]
            shape = (stated.get("output_features") or {}).get("action", {}).get("shape")
        self.max_tokens: int = stated.get("tokenizer_max_length", 200)
        self.state_size, self.action_size = self._size("state"), self._size("actions")
        """None where it has no statistics, and so takes or gives normalised values."""
        self.width: int = self.action_size or (shape[0] if shape else config.max_action_dim)
        if self.state_size is None:
            self.processor.state_mean, self.processor.state_std = [0.0], [1.0]
        if self._is_early:
            self._pad_the_state(stated.get("max_state_dim", 32))
        kind, dtype = stock.PI05ForConditionalGeneration, getattr(torch, settings.dtype)
        self.model = load_weights(kind, folder, config, settings, dtype, "sdpa")
        # The expert reads only the backbone's keys and values, and none comes after this layer.
        (backbone := self.model.model.vlm.language_model).layers[-1].mlp = torch.nn.Identity()
        for layer in (*backbone.layers, *self.model.model.dit.layers):
            layer.self_attn.register_forward_pre_hook(_unmasked, with_kwargs=True)
        # The actions add up in float32, as the makers' do. bfloat16 would round them at each step.
        projection = self.model.embed_action_time.action_in_proj
        projection.register_forward_pre_hook(lambda _, given: given[0].to(dtype))

    def inputs(self, pictures: list[Image.Image], text: str, state: Tensor) -> Any:
        """As the checkpoint saw them in training. PaliGemma's processor would stretch a picture."""
        images: list[Any] = pictures
        options = {}
        if self._is_lerobot:
            images = [_letterbox(own, self._side, -1 if self._is_early else 0) for own in pictures]
            options = {"do_resize": False, "do_rescale": False}
        made = self.processor([images], [text], state=state, padding="longest", **options)
        return made.to(self.model.device).to(self.model.dtype)

    def in_robot_units(self, actions: Tensor) -> Tensor:
        """The inverse of the processor's `normalize`, which transformers leaves to its caller."""
        actions, own = actions[..., : self.width], self.processor
        if own.actions_q01 is not None and own.actions_q99 is not None:
            low, high = torch.tensor(own.actions_q01), torch.tensor(own.actions_q99)
            return (actions + 1) / 2 * (high - low) + low
        if self.action_size is None:
            return actions
        return actions * torch.tensor(own.actions_std) + torch.tensor(own.actions_mean)

    def _pad_the_state(self, size: int) -> None:
        build = self.processor.build_prompts
        self.processor.build_prompts = lambda text, images, state: build(
            text, images, functional.pad(state, (0, max(size - state.shape[-1], 0)))
        )

    def _size(self, feature: str) -> int | None:
        for pair in (("q01", "q99"), ("mean", "std")):
            first, second = (getattr(self.processor, f"{feature}_{name}") for name in pair)
            if first is not None and second is not None:
                return len(first)
        return None


def _check_variant(name: str, stated: dict[str, Any], side: int) -> None:
    """transformers reads none of these keys, and some would load and then run wrongly."""
    usual: dict[str, Any] = dict.fromkeys(_UNSUPPORTED, False) | {"image_resolution": [side, side]}
    usual |= {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
    for key, value in usual.items():
        if stated.get(key, value) != value:
            raise InputError(
                f"{name!r} has `{key}: {stated[key]}`, which omni lacks. Run it with LeRobot."
            )


def _tuned_before_0_5(folder: Path, stated: dict[str, Any]) -> bool:
    """Until then, LeRobot padded the prompt's state with zeros, and pictures with less than black.

    No file names its version, but 0.5.0 added the first of these keys, and 0.5.1 the second.
    """
    if not (file := folder / "train_config.json").is_file():
        return False
    keys = json.loads(file.read_bytes()).keys() | stated.keys()
    return "policy" in keys and not keys & {"cudnn_deterministic", "use_relative_actions"}


def _letterbox(picture: Image.Image, side: int, border: float) -> Tensor:
    """Centred in a square, from 0 to 1. LeRobot shrinks with no antialiasing."""
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255
    scale = max(picture.size) / side
    width, height = (max(int(own / scale), 1) for own in picture.size)
    left, top = (side - width) // 2, (side - height) // 2
    square = torch.full((3, side, side), float(border))
    shrunk = functional.interpolate(pixels, (height, width), mode="bilinear")
    square[:, top : top + height, left : left + width] = shrunk[0]
    return square


def _unmasked(module: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """In a lone, unpadded observation every query sees every key. Fast kernels refuse a mask."""
    return args, kwargs | {"attention_mask": None, "is_causal": False}


def _steps(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """What LeRobot does around the model. Skipping a step would move the robot wrongly."""
    for file in sorted(folder.glob("policy_p*processor.json")):
        for step in json.loads(file.read_bytes())["steps"]:
            name = step.get("registry_name") or step.get("class")
            if name not in _STEPS and step.get("config", {}).get("enabled", True):
                raise InputError(
                    f"{file} has the step {name}, which omni lacks. Remove it from the file, and "
                    "do its work in the client."
                )
            yield name, step


def _download_processor(repository: Repository) -> Path:
    """LeRobot's checkpoints have none, and name their backbone's."""
    if repository.has("tokenizer_config.json"):
        return _processor_in(repository)
    step = dict(_steps(repository.folder)).get("tokenizer_processor", {})
    source = step.get("config", {}).get("tokenizer_name") or _BACKBONE
    if not Path(source).is_absolute() and repository.has_folder(source):
        return _processor_in(repository, source)
    try:
        return open_model(source, None, _processor_in)
    except (InputError, HubError) as error:
        raise type(error)(
            f"{repository.name!r} takes its processor from {source}. {error} A PI05Processor "
            "that is saved beside the weights would be used in its place."
        ) from error


def _processor_in(repository: Repository, subfolder: str = "") -> Path:
    repository.download_metadata(subfolder)
    check_vocabulary(repository, subfolder)
    return repository.folder / subfolder


def _add_statistics(processor: Any, feature: str, folder: Path, step: Any) -> None:
    if not (step and step.get("state_file")):
        return
    modes, (key, group) = step["config"]["norm_map"], _FEATURES[feature]
    if modes.get("VISUAL", "IDENTITY") != "IDENTITY":
        raise InputError(f"{folder} normalises pictures by {modes['VISUAL']}, which omni cannot.")
    if (mode := modes.get(group, "IDENTITY")) == "IDENTITY":
        return
    tensors = load_file(folder / step["state_file"])
    if any(name.startswith(f"{key}.") for name in tensors):
        names = ("mean", "std") if mode == "MEAN_STD" else ("q01", "q99")
        setattr(processor, f"{feature}_q01", None)  # A range would win over a mean.
        for ours, theirs in zip(names, _STATISTICS[mode], strict=True):
            setattr(processor, f"{feature}_{ours}", tensors[f"{key}.{theirs}"].flatten().tolist())
