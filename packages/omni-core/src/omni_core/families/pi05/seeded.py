"""Saves Pi0.5 with seeded weights, in the layout of LeRobot's checkpoints."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

LOW = [-2.0, 0.0, -0.5, 1.0]
HIGH = [2.0, 3.0, 0.5, 9.0]
"""The robot's range, for its state and for its actions."""
STATE = [0.3, 1.0, -0.2, 4.0]
TASK = "put the mug on the plate"

_PATCH = 14
_BACKBONE = "paligemma_with_expert.paligemma"
_EXPERT = "paligemma_with_expert.gemma_expert"
_PUBLISHED_PREFIXES = {
    "model.vlm.language_model.embed_tokens.": f"{_BACKBONE}.lm_head.",  # The two are tied.
    "model.vlm.vision_tower.": f"{_BACKBONE}.model.vision_tower.vision_model.",
    "model.vlm.": f"{_BACKBONE}.model.",
    "model.dit.": f"{_EXPERT}.model.",
    "embed_action_time.": "",
}


def _published_name(name: str) -> str:
    """Returns a tensor's name in lerobot/pi05_base. Those of `save_pretrained` differ."""
    for prefix, published in _PUBLISHED_PREFIXES.items():
        if name.startswith(prefix):
            return published + name.removeprefix(prefix)
    return name


def save_pi05(folder: Path, width: int = 32, layers: int = 2, side: int = 56) -> Path:
    """Saves a checkpoint for pictures of `side` pixels.

    As LeRobot's do, it names a PaliGemma for its processor. That one is saved in `backbone`.
    """
    import transformers

    library: Any = transformers
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", "\n"]
    words += map(chr, range(33, 127))
    tokenizer = library.GemmaTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[])
    size = {"height": side, "width": side}
    pictures = library.SiglipImageProcessor(size=size, image_seq_length=(side // _PATCH) ** 2)
    processor = library.PaliGemmaProcessor(pictures, tokenizer)
    processor.save_pretrained(folder / "backbone")

    def tower(model_type: str, hidden: int, ratio: int, **others: Any) -> dict[str, Any]:
        shape = {
            "hidden_size": hidden,
            "intermediate_size": ratio * hidden,
            "num_hidden_layers": layers,
        }
        return {"model_type": model_type, "num_attention_heads": 4, **shape, **others}

    heads = {"num_key_value_heads": 1, "head_dim": width // 4, "vocab_size": len(tokenizer)}
    backbone = {
        "model_type": "paligemma",
        "text_config": tower("gemma", width, 8, **heads),
        "vision_config": tower(
            "siglip_vision_model", width // 2, 4, image_size=side, patch_size=_PATCH
        ),
        "projection_dim": width,
        "image_token_index": processor.image_token_id,
    }
    backbone["vision_config"]["vision_use_head"] = False
    torch.manual_seed(0)
    config = library.PI05Config(
        vlm_config=backbone, dit_config=tower("gemma", width // 2, 4, **heads)
    )
    model = library.PI05ForConditionalGeneration(config)
    for name, tensor in model.state_dict().items():  # The expert's gates start at zero.
        if name.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5 * (4 if ".dense." in name else 1))
    model.config.save_pretrained(folder)
    tensors = {_published_name(name): tensor for name, tensor in model.state_dict().items()}
    # The published files also hold the expert's head, which nothing reads.
    tensors[f"{_EXPERT}.lm_head.weight"] = torch.zeros(len(tokenizer), width // 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _convert_config(folder / "config.json", side)
    tokenize = {"registry_name": "tokenizer_processor", "config": {"tokenizer_name": "backbone"}}
    _save_processor(
        folder, "policy_preprocessor", "normalizer_processor", "observation.state", tokenize
    )
    _save_processor(folder, "policy_postprocessor", "unnormalizer_processor", "action")
    return folder


def _convert_config(file: Path, side: int) -> None:
    """Rewrites transformers' config in LeRobot's form, with two cameras."""
    config = json.loads(file.read_text())
    camera = {"type": "VISUAL", "shape": [3, side, side]}
    config["type"] = config.pop("model_type")
    config["input_features"] = {f"observation.images.{name}": camera for name in ("top", "wrist")}
    file.write_text(json.dumps(config))


def _save_processor(
    folder: Path, name: str, first_step: str, feature: str, *later_steps: object
) -> None:
    """Saves one of LeRobot's processors, whose first step scales a feature by the robot's range."""
    file = f"{name}_step_0_{first_step}.safetensors"
    quantiles = {f"{feature}.q01": torch.tensor(LOW), f"{feature}.q99": torch.tensor(HIGH)}
    save_file(quantiles, folder / file)
    modes = {"norm_map": {"VISUAL": "IDENTITY", "STATE": "QUANTILES", "ACTION": "QUANTILES"}}
    steps = [{"registry_name": first_step, "config": modes, "state_file": file}, *later_steps]
    (folder / f"{name}.json").write_text(json.dumps({"name": name, "steps": steps}))


def views(seed: int = 0) -> list[Image.Image]:
    """Returns a picture from each of two cameras."""
    pixels = np.random.default_rng(seed).integers(0, 256, (2, 6, 8, 3), np.uint8)
    return [Image.fromarray(view).resize((320, 240)) for view in pixels]


def load_stock(folder: Path, low: Any = LOW, high: Any = HIGH) -> Callable[..., Any]:
    """Loads transformers' own model, and returns a function that plans actions with it.

    The function pads a wide picture to a square with the value `border`, as LeRobot does. With
    `border=None` it follows transformers' manual. Its actions are still normalised and padded.
    """
    import transformers
    from torchvision.transforms.v2 import functional  # type: ignore[import-untyped]

    library: Any = transformers
    model = library.PI05ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    processor = library.PI05Processor.from_pretrained(
        folder / "backbone", state_q01=low, state_q99=high
    )

    side = model.config.vlm_config.vision_config.image_size

    def square(picture: Image.Image, border: float) -> Any:
        height = side * picture.height // picture.width
        pixels = functional.resize(
            functional.to_image(picture) / 255, [height, side], antialias=False
        )
        return functional.pad(pixels, [0, (side - height) // 2], border)

    def act(
        pictures: Any, task: str, state: Any, seed: int, steps: Any = None, border: Any = 0
    ) -> Any:
        options = {}
        if border is not None:
            options = {"do_resize": False, "do_rescale": False}
            pictures = [square(picture, border) for picture in pictures]
        inputs = processor([pictures], task, state=[state], return_tensors="pt", **options)
        torch.manual_seed(seed)
        return model.sample_actions(**inputs, num_steps=steps).numpy()

    return act


def in_robot_units(actions: Any) -> Any:
    """Strips the padding from normalised actions, and scales them to the robot's range."""
    return (actions[..., : len(LOW)] + 1) / 2 * np.subtract(HIGH, LOW) + LOW
