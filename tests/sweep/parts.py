"""Builds a pipeline's parts: stock classes, with tiny configurations and seeded weights.

Every text and image encoder is 32 wide, so that any of them fits any denoiser.
"""

import inspect
import math
import re
import zlib
from functools import partial
from importlib import import_module

import diffusers
import torch
import transformers

from sweep import text

LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
ENCODER = {**LAYERS, **text.TOKENS}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 16}
VISION = {**LAYERS, "image_size": 16, "patch_size": 8}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
QWEN_VL_TEXT = {**DECODER, "rope_parameters": _ROPE}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_QWEN_VL = {
    **text.VISION_TOKENS,
    "text_config": QWEN_VL_TEXT,
    "vision_config": {**_QWEN_VISION, "out_hidden_size": 32, "fullatt_block_indexes": [0]},
}
QWEN3_VL = {
    **_QWEN_VL,
    "vision_config": {
        **_QWEN_VISION,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    },
}
IMAGE_VAE = {
    "block_out_channels": (8, 8, 8, 8),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
UNET = {
    "block_out_channels": (8, 16),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "layers_per_block": 1,
    "cross_attention_dim": 32,
    "attention_head_dim": 2,
    "norm_num_groups": 2,
}
_WAN_VAE = {"base_dim": 4, "z_dim": 16, "num_res_blocks": 1}
_SMALL_PICTURES = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}

TINY = {
    "AutoencoderKL": {**IMAGE_VAE, "sample_size": 32},
    "AutoencoderKLQwenImage": _WAN_VAE,
    "AutoencoderKLWan": _WAN_VAE,
    "BertModel": ENCODER,
    "CLIPImageProcessor": _SMALL_PICTURES,
    "CLIPTextModel": ENCODER,
    "CLIPTextModelWithProjection": {**ENCODER, "projection_dim": 32},
    "CLIPVisionModel": VISION,
    "CLIPVisionModelWithProjection": {**VISION, "projection_dim": 32},
    "ControlNetModel": {**UNET, "conditioning_embedding_out_channels": (4, 4, 4, 4)},
    "DDIMScheduler": {"steps_offset": 1, "clip_sample": False},
    "Gemma2Model": DECODER,
    "LlamaForCausalLM": DECODER,
    "LlamaModel": DECODER,
    "Qwen2_5_VLForConditionalGeneration": _QWEN_VL,
    "Qwen2_5_VLTextModel": QWEN_VL_TEXT,
    "Qwen3ForCausalLM": DECODER,
    "Qwen3Model": DECODER,
    "Qwen3VLForConditionalGeneration": QWEN3_VL,
    "Qwen3VLModel": QWEN3_VL,
    "SiglipImageProcessor": {"size": {"height": 16, "width": 16}},
    "SiglipVisionModel": VISION,
    "T5EncoderModel": T5,
    "UMT5EncoderModel": T5,
    "UNet2DConditionModel": {
        **UNET,
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "sample_size": 4,
    },
}
"""The configurations of the classes that many families share."""

_BY_ANNOTATION = {
    r"SafetyChecker|Watermarker": None,
    r"Qwen\w*Tokenizer": text.chat_tokenizer,
    r"Tokenizer|TokenizersBackend|PythonBackend": text.tokenizer,
    r"Qwen2VLProcessor": text.qwen_processor,
    r"Qwen2_5_VLProcessor": partial(text.qwen_processor, "Qwen2_5_VLProcessor"),
    r"Qwen3VLProcessor": partial(text.qwen_processor, "Qwen3VLProcessor", 16),
}
_CONCRETE = {"KarrasDiffusionSchedulers": "DDIMScheduler", "Gemma2PreTrainedModel": "Gemma2Model"}


class Part:
    """A Part is a class of diffusers or transformers, with changes to its entry in `TINY`.

    A class that neither library exports is named by its path under `diffusers.`.
    """

    def __init__(self, kind, /, **config):
        self.kind = kind
        self.config = config

    def but(self, **changes):
        return Part(self.kind, **{**self.config, **changes})

    def __call__(self):
        module, _, name = self.kind.rpartition(".")
        config = {**TINY.get(name, {}), **self.config}
        if module:
            part_class = getattr(import_module(f"diffusers.{module}"), name)
        else:
            part_class = getattr(diffusers, name, None) or getattr(transformers, name)
        if issubclass(part_class, transformers.PreTrainedModel):
            return seeded(part_class(part_class.config_class(**config)))
        part = part_class(**config)
        return seeded(part) if isinstance(part, torch.nn.Module) else part


def with_layers(config, count):
    """Returns a Qwen-VL that is deep and only 8 wide, for a pipeline that reads given layers."""
    narrow = {"num_hidden_layers": count, "hidden_size": 8, "intermediate_size": 8}
    return {**config, "text_config": {**config["text_config"], **narrow}}


def seeded(model):
    """Draws every weight anew. A layer that starts as zero or one would hide a dropped input."""
    for name, parameter in model.named_parameters():
        if not (parameter.is_floating_point() and parameter.numel()):
            continue
        noise = torch.randn_like(parameter)
        if parameter.squeeze().dim() > 1:
            # A control picture would fade away in a ControlNet's long stack of bare convolutions.
            gain = 2 if "cond_embedding" in name else 1
            parameter.data = gain * noise / math.sqrt(parameter[0].numel())
        else:
            parameter.data = 0.2 * noise + float((parameter == 1).all())
    return model.eval()


def build(part, name):
    """Returns the constructor's argument `name`, with weights that depend only on that name."""
    if not callable(part):
        return part
    torch.manual_seed(zlib.crc32(name.encode()))
    return part()


def part_for(parameter):
    """Returns the part for a constructor's parameter: the first class that its annotation names."""
    annotation = inspect.formatannotation(parameter.annotation)
    names = re.findall(r"\b(?!Union|Optional|None)[A-Z]\w+", annotation)
    for pattern, part in _BY_ANNOTATION.items():
        if names and re.search(pattern, names[0]):
            return part
    for name in (_CONCRETE.get(name, name) for name in names):
        if name in TINY or name.endswith("Scheduler"):
            return Part(name)
    raise LookupError(f"Give the case a part for `{parameter.name}`, which is a {annotation}.")
