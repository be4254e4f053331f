"""Saves transformers' image-text-to-text models as stand-ins: tiny, seeded, with their processors.

The classes are the real ones. The tokenizer is one of bytes, and the chat template is made up.
"""

import inspect
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from omni_core.api import Cores, Request, Text
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.recognition import kinds_of
from omni_core.runtime.stage_loading import open_stage

LENGTH = 4
WIDTH = 128
VOCABULARY = 512
_SIZES = {
    r"(?!.*(expert|moe|per_layer)).*(hidden_size|embed_dim|d_model|hidden_dim)": WIDTH,
    r"word_embed_proj_dim|projection_dim": WIDTH,
    r"vision_output_dim|projector_(in|out)put_dim|output_dim|out_dim": WIDTH,
    r".*(intermediate_size.*|ffn_dim|mlp_dim)|d_ff": 64,
    r"(num_hidden_|num_|encoder_|decoder_|num_global_|num_decoder_)?layers|depth": 2,
    r".*(attention_heads|key_value_heads)|num_heads|n_head": 1,
    r"(n_routed|num_local|num|moe_num)_experts": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_kv_shared_layers": 1,
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"(q|kv)_lora_rank": 32,
}
_LAYER_INDICES = re.compile(r".*(_indexes|_indices|cross_attention_layers)")
_TOKEN_ATTRIBUTES = [
    *("image", "video", "audio", "boi", "eoi", "boa", "eoa", "vision_start", "vision_end"),
    *("image_start", "image_end", "video_start", "video_end", "image_id_start", "image_id_end"),
    *("slice_start", "slice_end", "image_wrapper", "context_image", "start_image", "end_image"),
    *("eol", "eof", "img_line_break", "image_boundary", "image_break"),
]
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
"""Like many real ones, it writes nothing for a message whose content is a plain string."""
WITHOUT_TEMPLATE = {
    *("blip", "blip-2", "florence2", "fuyu", "git", "instructblip", "kosmos-2", "kosmos-2.5"),
    *("paligemma", "pix2struct", "pp_formulanet", "udop", "vision-encoder-decoder"),
    *("got_ocr2", "idefics"),
}
WITHOUT_TEXT = {"got_ocr2", "pix2struct", "pp_formulanet", "vision-encoder-decoder"}
_SAME_PROCESSOR = {
    "cosmos3_omni": "qwen3_vl",
    "diffusion_gemma": "gemma4",
    "fast_vlm": "llava",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "glmga": "glm46v",
    "qwen3_vl_moe": "qwen3_vl",
}
_CLIP_TOKENS = {
    "patch_size": 14,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
_LLAVA = {
    "images": {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}},
    "processor": _CLIP_TOKENS,
}
_GEMMA3 = {"images": {"size": {"height": 64, "width": 64}}, "processor": {"image_seq_length": 4}}
_GEMMA3_SIZES = {"vision_config.image_size": 64, "mm_tokens_per_image": 4}
_GEMMA4 = {"config": {"text_config.per_layer_config": {1: {"head_dim": 64}}, "vision_config": {}}}
_THREE_AXES = {"text_config.rope_parameters.mrope_section": [16, 24, 24]}
_GLM = {"config": _THREE_AXES}
_PATCHES_OF_14 = {"config": {"vision_config.patch_size": 14}}
_PIXTRAL = {
    "images": {"patch_size": 14},
    "processor": {"patch_size": 14, "spatial_merge_size": 2},
    "config": {"vision_config.head_dim": WIDTH},
}
_AT_224 = {"size": {"height": 224, "width": 224}}
_AT_384 = {"config": {"vision_config.image_size": 384}}
_AT_448 = {"size": {"height": 448, "width": 448}}
_QUERIES = {
    "images": _AT_224,
    "processor": {"num_query_tokens": 32},
    "tokens": {"image_token": None},
    "config": {"num_query_tokens": 32, "image_token_index": "<image>"},
}
RECIPES = {
    "aria": {"config": {"vision_config.image_size": 980, "vision_config.patch_size": 14}},
    "aya_vision": {
        "images": {"size": {"height": 364, "width": 364}},
        "config": {"vision_config.image_size": 364},
    },
    "blip-2": _QUERIES,
    "cosmos3_omni": _PATCHES_OF_14,
    "deepseek_vl": _AT_384,
    "deepseek_vl_hybrid": _AT_384,
    "florence2": {
        "images": _AT_224 | {"image_seq_length": 50},
        "images_class": "CLIPImageProcessor",
        "config": {"vision_config.embed_dim": [32] * 4, "vision_config.depths": [1] * 4},
    },
    "gemma3": _GEMMA3 | {"config": _GEMMA3_SIZES | {"image_token_index": "<image>"}},
    "gemma4": _GEMMA4 | {"sounds_class": "Gemma4AudioFeatureExtractor"},
    "gemma4_unified": {
        "config": _GEMMA4["config"]
        | {"vision_config.mm_embed_dim": WIDTH, "vision_config.output_proj_dims": WIDTH}
    },
    "glm46v": _GLM,
    "molmo2": {
        "config": {"adapter_config.vision_feature_layer": [0, 1], "image_token_id": "<im_patch>"}
    },
    "ernie4_5_vl_moe": {"videos": {"draw_on_frames": False}},
    "glm4v": _GLM,
    "glm_ocr": _GLM,
    "glmga": _GLM,
    "got_ocr2": {"images": {"size": {"height": 1024, "width": 1024}}},
    "idefics3": {
        "images": {"do_image_splitting": False, "max_image_size": {"longest_edge": 64}},
        "processor": {"image_seq_len": 4},
        "config": {"vision_config.image_size": 64, "vision_config.patch_size": 16},
    },
    "inkling2": {"config": {"text_config.unpadded_vocab_size": VOCABULARY}},
    "inkling2_loop": {"config": {"text_config.unpadded_vocab_size": VOCABULARY}},
    "instructblip": _QUERIES,
    "internvl": {"images": _AT_448},
    "janus": {"config": {"vq_config.base_channels": 32, "vq_config.num_embeddings": 32}},
    "kosmos-2": {"class": "Kosmos2Processor", "processor": {"num_patch_index_tokens": 16}},
    "kosmos-2.5": {
        "class": "Kosmos2_5Processor",
        "config": {"vision_config.patch_embed_hidden_size": 768},
    },
    "lfm3_vl": _PATCHES_OF_14,
    "lighton_ocr": _PIXTRAL,
    "llama4": {
        "config": {
            "vision_config.image_size": 336,
            "vision_config.intermediate_size": 4 * WIDTH,
            "image_token_index": "<|patch|>",
        }
    },
    "llava": _LLAVA,
    "llava_next": _LLAVA,
    "llava_next_video": _LLAVA,
    "llava_onevision": {
        "processor": {"num_image_tokens": 729, "vision_feature_select_strategy": "full"}
    },
    "minicpm_ocr": _PATCHES_OF_14,
    "minicpmv4_6": _PATCHES_OF_14,
    "minicpmv4_7": _PATCHES_OF_14,
    "minimax_m3_vl": {"more_tokens": ["]<]image[>[", "]<]start of image[>[", "]<]end of image[>["]},
    "mistral3": _PIXTRAL,
    "mistral_large4": _PIXTRAL,
    "mllama": {
        "images": _AT_448,
        "config": {"vision_config.vision_output_dim": 2 * WIDTH, "vision_config.patch_size": 56},
    },
    "muse_glimmer": {"config": {"out_hidden_size": 4 * WIDTH}},
    "ovis2": {
        "images": _AT_224,
        "processor": {"image_seq_length": 256},
        "config": {"image_token_id": "<IMG_ATOM>"},
        "more_tokens": ["<IMG_ATOM>"],
    },
    "paligemma": {"images": _AT_224 | {"image_seq_length": 256}},
    "pix2struct": {
        "images": {"max_patches": 16},
        "config": {"vision_config.patch_embed_hidden_size": 768},
    },
    "pp_formulanet": {"images": {"size": {"height": 512, "width": 512}}},
    "qianfan_ocr": {"placeholder": "<image>", "images": _AT_448},
    "qwen3_5": _PATCHES_OF_14,
    "qwen3_5_moe": _PATCHES_OF_14,
    "qwen2_5_vl": {"config": _THREE_AXES, "placeholder": "<vision_start><image><vision_end>"},
    "qwen3_vl": {"config": _PATCHES_OF_14["config"] | _THREE_AXES},
    "qwen3_vl_moe": _PATCHES_OF_14,
    "step3p7": {"config": {"text_config.sliding_window": 64}},
    "t5gemma2": _GEMMA3
    | {
        "config": {f"encoder.{k}": v for k, v in _GEMMA3_SIZES.items()}
        | {"image_token_index": "<image>"}
    },
    "video_llama_3": _PATCHES_OF_14,
    "vipllava": _LLAVA | {"config": {"vision_feature_layers": [-1, -2]}},
    "vision-encoder-decoder": {
        "class": "TrOCRProcessor",
        "images_class": "ViTImageProcessor",
        "default": lambda: transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            transformers.ViTConfig(), transformers.TrOCRConfig()
        ),
    },
}
"""What a model needs beyond its classes' defaults, which often do not fit each other."""


def picture(seed, size=(64, 48)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def save_sight_model(folder, model_type, dtype=torch.float32):
    recipe = RECIPES.get(model_type, {})
    processor = _processor(model_type, recipe)
    config = _config(model_type, processor, recipe)
    auto_class = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    assert size < 5e7, f"{model_type} still has {size} parameters"
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    with torch.no_grad():  # The stock values are so small that a picture would change no token.
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and parameter.is_floating_point():
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif "gate" in name or "alpha" in name:
                parameter.fill_(1)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def parts(question, pictures):
    """Returns a message's content as omni takes it."""
    images = [{"type": "image_url", "image_url": {"url": image}} for image in pictures]
    return [*images, {"type": "text", "text": question}]


class StockModel:
    """A checkpoint as transformers runs it."""

    def __init__(self, folder, **processor_options):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        auto_class = transformers.AutoModelForImageTextToText
        self.model = auto_class.from_pretrained(folder, dtype=torch.float32)
        self._options = processor_options

    def inputs(self, question, pictures=(), earlier=()):
        if not self.processor.chat_template:
            text = {"text": question} if question else {}
            return self.processor(images=pictures, **text, return_tensors="pt")
        messages = [*earlier, {"role": "user", "content": parts(question, pictures)}]
        return self.processor.apply_chat_template(
            [
                message | {"content": list(map(_stock_part, message["content"]))}
                for message in messages
            ],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **({"processor_kwargs": self._options} if self._options else {}),
        )

    def answer(self, question, pictures=(), earlier=(), length=LENGTH):
        return self.answer_to(self.inputs(question, pictures, earlier).to(torch.float32), length)

    def answer_to(self, inputs, length=LENGTH):
        """Returns the greedy tokens, and what their log-probabilities must be close to."""
        output = self.model.generate(
            **inputs,
            max_new_tokens=length,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, -len(output.logits) :].tolist()
        steps = zip(output.logits, tokens, strict=True)
        logprobs = [float(logits[0].float().log_softmax(-1)[token]) for logits, token in steps]
        if len(tokens) < length or tokens[-1] == self.processor.tokenizer.eos_token_id:
            logprobs.pop()  # A stop token has none.
        return tokens, pytest.approx(logprobs, abs=2e-4)


def _stock_part(part):
    is_image = part["type"] == "image_url"
    return {"type": "image", "image": part["image_url"]["url"]} if is_image else part


def sight_stage(folder, platform="cpu", **values):
    """Returns the stage that omni chooses for the folder, with no runtime around it."""
    assert kinds_of(str(folder)) == ("text",)
    values = {"dtype": "float32", **values}
    config = StageConfig(kind="text", model=str(folder), values=values)
    return closing(open_stage(config, open_platform(platform), Cores(), None))


def text_chunks(stage, question, pictures=(), **options):
    options = {"temperature": 0, "max_tokens": LENGTH} | options
    request = Request(
        seed=0, prompt=question or None, input=list(pictures) or None, options=options
    )
    stage.check(request)
    chunks = []
    stage.run(request, chunks.append)
    return [chunk for chunk in chunks if isinstance(chunk, Text)]


def answer(stage, question, pictures=(), **options):
    """Returns a stage's greedy tokens and their log-probabilities."""
    chunks = text_chunks(stage, question, pictures, logprobs=True, **options)
    tokens = [token for chunk in chunks for token in chunk.tokens]
    return tokens, [each.logprob for chunk in chunks for each in chunk.logprobs]


def _tokenizer(more_tokens, other_names):
    names = {f"{name}_token": f"<{name}>" for name in _TOKEN_ATTRIBUTES} | other_names
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ["<pad>", "<s>", "</s>", "<unk>", *letters]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens={name: token for name, token in names.items() if token},
    )
    tokenizer.add_tokens(list(more_tokens), special_tokens=True)
    return tokenizer


def _processor(model_type, recipe):
    like = _SAME_PROCESSOR.get(model_type, model_type)
    processor_class = getattr(transformers, recipe.get("class") or PROCESSOR_MAPPING_NAMES[like])
    # A processor's source names the control tokens that it expects a tokenizer to have.
    source = inspect.getsource(inspect.getmodule(processor_class))
    named = sorted(set(re.findall(r'"(<[^<>"{} ]+>|\[[A-Z_]+\])"', source)))
    pieces = {}
    for name in processor_class.get_attributes():
        if name == "image_processor":
            part_class = recipe.get("images_class") or IMAGE_PROCESSOR_MAPPING_NAMES[like]
            pieces[name] = _class_named(part_class)(**recipe.get("images", {}))
        elif name == "video_processor":
            pieces[name] = _class_named(VIDEO_PROCESSOR_MAPPING_NAMES[like])(
                **recipe.get("videos", {})
            )
        elif "tokenizer" in name:
            pieces[name] = _tokenizer(
                named + recipe.get("more_tokens", []), recipe.get("tokens", {})
            )
        else:
            pieces[name] = _class_named(recipe.get("sounds_class", "WhisperFeatureExtractor"))()
    processor = processor_class(**pieces, **recipe.get("processor", {}))
    if model_type not in WITHOUT_TEMPLATE:
        placeholder = recipe.get("placeholder") or str(processor.image_token)
        if getattr(processor, "vision_start_token", None) and "placeholder" not in recipe:
            placeholder = processor.vision_start_token + placeholder + processor.vision_end_token
        processor.chat_template = _TEMPLATE.replace("PICTURE", placeholder)
    return processor


def _class_named(names):
    return getattr(transformers, names if isinstance(names, str) else [*names.values()][-1])


def _config(model_type, processor, recipe):
    default = recipe["default"]() if "default" in recipe else None
    default = default or transformers.AutoConfig.for_model(model_type)
    values = _shrunk(default.to_dict(), processor)
    for path, value in recipe.get("config", {}).items():
        *parents, key = path.split(".")
        level = values
        for parent in parents:
            level = level[parent]
        is_token = isinstance(value, str) and "token" in key
        if value == {}:  # The part is optional, and takes its own defaults.
            value = _shrunk(type(default).sub_configs[key]().to_dict(), processor)
        level[key] = processor.tokenizer.convert_tokens_to_ids(value) if is_token else value
    return type(default).from_dict(values)


def _shrunk(values, processor):
    depth = values.get("num_hidden_layers")
    shrunk = {}
    for key, value in values.items():
        key = str(key)
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            value = _shrunk(value, processor)
        elif token := re.fullmatch(r"(\w+_token)_(id|index)", key):
            value = _token_id(processor, token[1], value)
        elif type(value) is int and value > 0 and size:
            value = size
        elif isinstance(value, list) and value and _LAYER_INDICES.fullmatch(key):
            value = [1]
        elif isinstance(value, list) and len(value) == depth and depth > 4:
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        shrunk[key] = value
    return shrunk


def _token_id(processor, name, default):
    tokenizer = processor.tokenizer
    if name == "decoder_start_token":
        name = "bos_token"
    for owner in (processor, tokenizer):
        token = getattr(owner, f"{name}_id", None)
        if token is None and getattr(owner, name, None):
            token = tokenizer.convert_tokens_to_ids(str(getattr(owner, name)))
        if token is not None:
            return token
    return None if default is None else VOCABULARY - 1
