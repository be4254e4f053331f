"""Loads Pi0.5, from LeRobot's layout or transformers', with its robot's statistics."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from omni_core.api import InputError, MemoryEstimate
from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.errors import HubError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_model_quantization,
    explaining_failures,
    find_weights,
    load_weights,
)
from omni_core.checkpoints.repository import Repository, read_json
from omni_core.checkpoints.sizes import skeleton_bytes
from omni_core.checkpoints.weights import WeightFiles
from omni_core.config.settings import Settings
from omni_core.families.pi05.keys import PolicyConfig
from omni_core.options.action import MAX_CAMERAS
from omni_core.planning.decoding_memory import DecoderShape

_stock: Any = transformers  # Older releases lack the classes, so their types cannot be checked.

_DEFAULT_PROCESSOR = "google/paligemma-3b-pt-224"
# LeRobot's ways to normalise, and the statistics of each. All but the first are ranges.
_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
    "MIN_MAX": ("min", "max"),
}
_DEFAULT_MAX_TOKENS = 200
_DEFAULT_STATE_WIDTH = 32
# For the processor's features, LeRobot's key in the statistics and its name in `norm_map`.
_FEATURES = {"state": ("observation.state", "STATE"), "actions": ("action", "ACTION")}
_KNOWN_STEPS = {
    *("rename_observations_processor", "to_batch_processor", "device_processor"),
    *("normalizer_processor", "unnormalizer_processor", "tokenizer_processor"),
    "pi05_prepare_state_tokenizer_processor_step",
}
_USUAL_CAMERAS = 3
_UNSUPPORTED_SWITCHES = ("use_visual_memory", "use_proprioceptive_memory", "use_relative_actions")


def check_policy(repository: Repository, settings: Settings) -> WeightFiles:
    """Checks the checkpoint without downloading its weights, and returns those to download."""
    config_json = repository.read_json("config.json")
    if "pi05" not in (config_json.get("type"), config_json.get("model_type")):
        raise InputError(f"{repository.name!r} is not a Pi0.5 model. Give one: lerobot/pi05_base.")
    check_model_quantization(repository)
    repository.download_metadata()
    with explaining_failures(repository.name):
        side = _model_config(config_json).vlm_config.vision_config.image_size
        _check_variant(repository.name, config_json, side)
        for _, step in _processor_steps(repository.folder):
            if statistics := step.get("state_file"):
                repository.path(statistics)
    return find_weights(repository, settings)


def estimate_policy(repository: Repository, settings: Settings) -> MemoryEstimate:
    """Returns the memory of the model, and of one request with three cameras."""
    config = _model_config(repository.read_json("config.json"))
    with torch.device("meta"):
        skeleton = _stock.PI05ForConditionalGeneration(config)
    dtype = getattr(torch, settings.dtype)
    vision = config.vlm_config.vision_config
    tokens = _USUAL_CAMERAS * (vision.image_size // vision.patch_size) ** 2 + _DEFAULT_MAX_TOKENS
    shape = DecoderShape.of(config.vlm_config.text_config)
    return MemoryEstimate(
        weight_bytes=skeleton_bytes(skeleton, dtype),
        working_bytes=shape.activation_bytes(tokens, dtype.itemsize)
        + tokens * shape.token_bytes(dtype.itemsize),
    )


def _model_config(config_json: dict[str, Any]) -> Any:
    if not hasattr(_stock, "PI05Config"):
        raise InputError("Pi0.5 needs a newer transformers. Install 5.25 or later.")
    return _stock.PI05Config.from_dict(config_json | {"model_type": "pi05"})


def _download(repository: Repository, settings: Settings) -> tuple[Path, Path]:
    """Returns the folders of the model and of its processor."""
    weights = check_policy(repository, settings)
    processor = _download_processor(repository)
    weights.download()
    return repository.folder, processor


class Policy:
    """Holds a loaded Pi0.5, and converts between a robot's values and the model's."""

    def __init__(self, name: str, settings: Settings) -> None:
        if not find_spec("torchvision"):
            raise InputError("Pi0.5 needs torchvision. Install `omni-core[vision]`.")
        download = partial(_download, settings=settings)
        folder, processor_folder = open_model(name, settings.revision, download)
        with explaining_failures(name):
            config_json = read_json(folder / "config.json")
            config = _model_config(config_json)
            self._side: int = config.vlm_config.vision_config.image_size
            steps = dict(_processor_steps(folder))
            self._is_lerobot = bool(steps) or "model_type" not in config_json
            self._predates_lerobot_0_5 = _predates_lerobot_0_5(folder, config_json)
            self.processor = _load_processor(processor_folder, folder, steps)
            features = config_json.get("input_features") or {}
            self.cameras = [key for key, feature in features.items() if feature["type"] == "VISUAL"]
            """The names of the cameras that it was trained with, in order, if it says."""
            action_shape = (config_json.get("output_features") or {}).get("action", {}).get("shape")
        self.max_cameras = len(self.cameras) or MAX_CAMERAS
        self.max_tokens: int = config_json.get("tokenizer_max_length", _DEFAULT_MAX_TOKENS)
        self.state_size = self._statistics_size("state")
        """The state's length, or None without statistics. The client then normalises the state."""
        self.action_size = self._statistics_size("actions")
        """An action's length, or None without statistics. Actions then stay normalised."""
        configured_width = action_shape[0] if action_shape else config.max_action_dim
        self.width: int = self.action_size or configured_width
        """How many values each action has, with statistics or without."""
        if self.state_size is None:  # These make the processor leave the state as it is.
            self.processor.state_mean = [0.0]
            self.processor.state_std = [1.0]
        if self._predates_lerobot_0_5:
            self._pad_the_state(config_json.get("max_state_dim", _DEFAULT_STATE_WIDTH))
        self.model = _load_model(folder, config, settings)

    def configure(self, stated: PolicyConfig) -> None:
        """Applies a deploy file's `model_config`, and refuses one that is for other weights."""
        config = self.model.config
        trained = {
            "chunk_size": config.chunk_size,
            "n_action_steps": config.chunk_size,  # A result always has the whole chunk.
            "max_action_dim": config.max_action_dim,
            "max_state_dim": self.processor.max_state_dim,
            "image_resolution": [self._side, self._side],
        }
        for key, value in trained.items():
            if getattr(stated, key) not in (None, value):
                raise InputError(
                    f"`model_config.{key}` is {getattr(stated, key)}, but this checkpoint needs "
                    f"{value}. Remove that key."
                )
        config.num_inference_steps = stated.num_inference_steps or config.num_inference_steps
        self.max_tokens = stated.tokenizer_max_length or self.max_tokens
        self.cameras = (stated.image_feature_keys or self.cameras)[: stated.max_cameras]
        self.max_cameras = len(self.cameras) or stated.max_cameras or MAX_CAMERAS

    def inputs(self, pictures: list[Image.Image], text: str, state: Tensor) -> Any:
        """Returns the model's inputs for one observation, prepared as they were in training."""
        images: list[Any] = pictures
        options = {}
        if self._is_lerobot:  # PaliGemma's processor would stretch the pictures.
            border = -1 if self._predates_lerobot_0_5 else 0
            images = [_letterbox(picture, self._side, border) for picture in pictures]
            options = {"do_resize": False, "do_rescale": False}
        inputs = self.processor([images], [text], state=state, padding="longest", **options)
        return inputs.to(self.model.device).to(self.model.dtype)

    def in_robot_units(self, actions: Tensor) -> Tensor:
        """Undoes the processor's normalisation, which transformers leaves to its caller."""
        actions = actions[..., : self.width]
        processor = self.processor
        if processor.actions_q01 is not None and processor.actions_q99 is not None:
            low = torch.tensor(processor.actions_q01)
            high = torch.tensor(processor.actions_q99)
            return (actions + 1) / 2 * (high - low) + low
        if self.action_size is None:
            return actions
        return actions * torch.tensor(processor.actions_std) + torch.tensor(processor.actions_mean)

    def _pad_the_state(self, size: int) -> None:
        build_prompts = self.processor.build_prompts

        def build_with_padding(text: Any, images: Any, state: Tensor) -> Any:
            padding = max(size - state.shape[-1], 0)
            return build_prompts(text, images, functional.pad(state, (0, padding)))

        self.processor.build_prompts = build_with_padding

    def _statistics_size(self, feature: str) -> int | None:
        for pair in (("q01", "q99"), ("mean", "std")):
            first, second = (getattr(self.processor, f"{feature}_{name}") for name in pair)
            if first is not None and second is not None:
                return len(first)
        return None


def _load_processor(processor_folder: Path, model_folder: Path, steps: dict[str, Any]) -> Any:
    processor = _stock.PI05Processor.from_pretrained(processor_folder)
    _add_statistics(processor, "state", model_folder, steps.get("normalizer_processor"))
    _add_statistics(processor, "actions", model_folder, steps.get("unnormalizer_processor"))
    return processor


def _load_model(folder: Path, config: Any, settings: Settings) -> Any:
    dtype = getattr(torch, settings.dtype)
    model = load_weights(
        _stock.PI05ForConditionalGeneration, folder, config, settings, dtype, "sdpa"
    )
    backbone = model.model.vlm.language_model
    # The expert reads only the backbone's keys and values, and none comes after this layer.
    backbone.layers[-1].mlp = torch.nn.Identity()
    for layer in (*backbone.layers, *model.model.dit.layers):
        layer.self_attn.register_forward_pre_hook(_unmasked, with_kwargs=True)
    # The actions add up in float32, as the makers' do. bfloat16 would round them at each step.
    projection = model.embed_action_time.action_in_proj
    projection.register_forward_pre_hook(lambda _, args: args[0].to(dtype))
    return model


def _check_variant(name: str, config_json: dict[str, Any], side: int) -> None:
    """Refuses LeRobot's variants. transformers reads none of their keys, and may run wrongly."""
    supported: dict[str, Any] = dict.fromkeys(_UNSUPPORTED_SWITCHES, False)
    supported["image_resolution"] = [side, side]
    supported |= {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
    for key, value in supported.items():
        if config_json.get(key, value) != value:
            raise InputError(
                f"{name!r} has `{key}: {config_json[key]}`, which omni lacks. Run it with LeRobot."
            )


def _predates_lerobot_0_5(folder: Path, config_json: dict[str, Any]) -> bool:
    """Returns whether a checkpoint was fine-tuned with a LeRobot older than 0.5.

    Those padded the prompt's state with zeros, and pictures with less than black. No file names the
    version, but 0.5.0 added the first of the keys below, and 0.5.1 the second.
    """
    file = folder / "train_config.json"
    if not file.is_file():
        return False
    keys = read_json(file).keys() | config_json.keys()
    return "policy" in keys and not keys & {"cudnn_deterministic", "use_relative_actions"}


def _letterbox(picture: Image.Image, side: int, border: float) -> Tensor:
    """Returns the picture centred in a square, from 0 to 1. Like LeRobot, it does not antialias."""
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255
    scale = max(picture.size) / side
    width, height = (max(int(length / scale), 1) for length in picture.size)
    left = (side - width) // 2
    top = (side - height) // 2
    square = torch.full((3, side, side), float(border))
    shrunk = functional.interpolate(pixels, (height, width), mode="bilinear")
    square[:, top : top + height, left : left + width] = shrunk[0]
    return square


def _unmasked(module: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """Drops the mask, which fast kernels refuse: in one unpadded observation, it hides nothing."""
    return args, kwargs | {"attention_mask": None, "is_causal": False}


def _processor_steps(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the steps that LeRobot runs around the model, by name.

    It refuses one that omni lacks, since skipping a step would move the robot wrongly.
    """
    for file in sorted(folder.glob("policy_p*processor.json")):
        for step in read_json(file)["steps"]:
            name = step.get("registry_name") or step.get("class")
            if name not in _KNOWN_STEPS and step.get("config", {}).get("enabled", True):
                raise InputError(
                    f"{file} has the step {name}, which omni lacks. Remove it from the file, and "
                    "do its work in the client."
                )
            yield name, step


def _download_processor(repository: Repository) -> Path:
    """Returns the processor's folder. LeRobot's checkpoints have none, but name a backbone's."""
    if repository.has("tokenizer_config.json"):
        return _processor_in(repository)
    step = dict(_processor_steps(repository.folder)).get("tokenizer_processor", {})
    source = step.get("config", {}).get("tokenizer_name") or _DEFAULT_PROCESSOR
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
    """Gives the processor the statistics that one of LeRobot's steps has for a feature."""
    if not (step and step.get("state_file")):
        return
    modes = step["config"]["norm_map"]
    key, group = _FEATURES[feature]
    if modes.get("VISUAL", "IDENTITY") != "IDENTITY":
        raise InputError(f"{folder} normalises pictures by {modes['VISUAL']}, which omni cannot.")
    mode = modes.get(group, "IDENTITY")
    if mode == "IDENTITY":
        return
    tensors = load_file(folder / step["state_file"])
    if any(name.startswith(f"{key}.") for name in tensors):
        names = ("mean", "std") if mode == "MEAN_STD" else ("q01", "q99")
        setattr(processor, f"{feature}_q01", None)  # A range would win over a mean.
        for name, lerobot_name in zip(names, _STATISTICS[mode], strict=True):
            values = tensors[f"{key}.{lerobot_name}"].flatten().tolist()
            setattr(processor, f"{feature}_{name}", values)
