"""Pi0.5 on seeded weights, in the layout of LeRobot's checkpoints."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from omni_core.bench.families.cases import Case, Functions
from omni_core.runtime.omni import Omni

LOW, HIGH = [-2.0, 0.0, -0.5, 1.0], [2.0, 3.0, 0.5, 9.0]
"""The robot's range, for its state and for its actions."""
STATE, TASK = [0.3, 1.0, -0.2, 4.0], "put the mug on the plate"

_BACKBONE, _EXPERT = "paligemma_with_expert.paligemma", "paligemma_with_expert.gemma_expert"
_PUBLISHED_PREFIXES = {
    "model.vlm.language_model.embed_tokens.": f"{_BACKBONE}.lm_head.",  # The two are tied.
    "model.vlm.vision_tower.": f"{_BACKBONE}.model.vision_tower.vision_model.",
    "model.vlm.": f"{_BACKBONE}.model.",
    "model.dit.": f"{_EXPERT}.model.",
    "embed_action_time.": "",
}


def _published_name(name: str) -> str:
    """A tensor's name in lerobot/pi05_base. `save_pretrained` would give some of them others."""
    for prefix, published in _PUBLISHED_PREFIXES.items():
        if name.startswith(prefix):
            return published + name.removeprefix(prefix)
    return name


def save_pi05(folder: Path, width: int = 32, layers: int = 2, side: int = 56) -> Path:
    """As LeRobot's do, it names a PaliGemma for its processor. That one is in `backbone`."""
    import transformers

    stock: Any = transformers
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", "\n"]
    words += map(chr, range(33, 127))
    tokenizer = stock.GemmaTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[])
    size = {"height": side, "width": side}
    pictures = stock.SiglipImageProcessor(size=size, image_seq_length=(side // 14) ** 2)
    processor = stock.PaliGemmaProcessor(pictures, tokenizer)
    processor.save_pretrained(folder / "backbone")

    def tower(kind: str, own: int, ratio: int, **others: Any) -> dict[str, Any]:
        shape = {"hidden_size": own, "intermediate_size": ratio * own, "num_hidden_layers": layers}
        return {"model_type": kind, "num_attention_heads": 4, **shape, **others}

    heads = {"num_key_value_heads": 1, "head_dim": width // 4, "vocab_size": len(tokenizer)}
    backbone = {
        "model_type": "paligemma",
        "text_config": tower("gemma", width, 8, **heads),
        "vision_config": tower(
            "siglip_vision_model", width // 2, 4, image_size=side, patch_size=14
        ),
        "projection_dim": width,
        "image_token_index": processor.image_token_id,
    }
    backbone["vision_config"]["vision_use_head"] = False
    torch.manual_seed(0)
    config = stock.PI05Config(
        vlm_config=backbone, dit_config=tower("gemma", width // 2, 4, **heads)
    )
    model = stock.PI05ForConditionalGeneration(config)
    for name, tensor in model.state_dict().items():  # The expert's gates start at zero.
        if name.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5 * (4 if ".dense." in name else 1))
    model.config.save_pretrained(folder)
    tensors = {_published_name(name): tensor for name, tensor in model.state_dict().items()}
    # The published files also hold the expert's head, which nothing reads.
    tensors[f"{_EXPERT}.lm_head.weight"] = torch.zeros(len(tokenizer), width // 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    stated = json.loads((folder / "config.json").read_text())
    camera = {"type": "VISUAL", "shape": [3, side, side]}
    stated["type"] = stated.pop("model_type")
    stated["input_features"] = {f"observation.images.{own}": camera for own in ("top", "wrist")}
    (folder / "config.json").write_text(json.dumps(stated))
    modes = {"norm_map": {"VISUAL": "IDENTITY", "STATE": "QUANTILES", "ACTION": "QUANTILES"}}
    tokenize = {"registry_name": "tokenizer_processor", "config": {"tokenizer_name": "backbone"}}
    for side_name, step, key, others in (
        ("pre", "normalizer_processor", "observation.state", [tokenize]),
        ("post", "unnormalizer_processor", "action", []),
    ):
        name = f"policy_{side_name}processor"
        file = f"{name}_step_0_{step}.safetensors"
        save_file(
            {f"{key}.q01": torch.tensor(LOW), f"{key}.q99": torch.tensor(HIGH)}, folder / file
        )
        steps = [{"registry_name": step, "config": modes, "state_file": file}, *others]
        (folder / f"{name}.json").write_text(json.dumps({"name": name, "steps": steps}))
    return folder


def views(seed: int = 0) -> list[Image.Image]:
    """Of two cameras."""
    pixels = np.random.default_rng(seed).integers(0, 256, (2, 6, 8, 3), np.uint8)
    return [Image.fromarray(own).resize((320, 240)) for own in pixels]


def load_stock(folder: Path, low: Any = LOW, high: Any = HIGH) -> Callable[..., Any]:
    """As transformers' manual does it, but a wide picture gets LeRobot's `border`, unless that is
    None. The actions are normalised, and padded."""
    import transformers
    from torchvision.transforms.v2 import functional  # type: ignore[import-untyped]

    stock: Any = transformers
    model = stock.PI05ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    processor = stock.PI05Processor.from_pretrained(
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
        options = {} if border is None else {"do_resize": False, "do_rescale": False}
        pictures = [square(own, border) for own in pictures] if options else pictures
        inputs = processor([pictures], task, state=[state], return_tensors="pt", **options)
        torch.manual_seed(seed)
        return model.sample_actions(**inputs, num_steps=steps).numpy()

    return act


def in_robot_units(actions: Any) -> Any:
    return (actions[..., : len(LOW)] + 1) / 2 * np.subtract(HIGH, LOW) + LOW


def _stock(folder: Path) -> Callable[[], Any]:
    act = load_stock(folder)
    return lambda: in_robot_units(act(views(), TASK, STATE, 0))


def _inside(omni: Omni) -> Functions:
    return [(omni._stage.components["model"], "sample_actions")]


CASES = (
    Case(
        title="Pi0.5, 6 layers of 768: 50 actions from two cameras, in 10 steps",
        library="transformers",
        save=partial(save_pi05, width=768, layers=6, side=224),
        stock=_stock,
        ask=lambda omni: omni.generate(TASK, input=views(), state=STATE, seed=0)[0].actions,
        inside=_inside,
        outside=lambda omni: [(omni._stage, "_report")],
    ),
)
