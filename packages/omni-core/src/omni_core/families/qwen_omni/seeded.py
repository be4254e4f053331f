"""Saves seeded Qwen3-Omni and Qwen2.5-Omni checkpoints in the real layout.

The codecs have their real vocabularies, rates and windows. `size` multiplies widths and depths.
No special token is ever the likeliest, so an answer and its speech run to their limits.
"""

from pathlib import Path
from typing import Any

import torch

from omni_core.families.qwen_omni.seeded_processor import processor_of

_VOCABULARY = 320
_HEAD_SIZE = 16
_QWEN3_CODES = 2048
_QWEN25_CODES = 8192
"""The sizes of the codecs' vocabularies. The Talkers' special tokens come after them."""


def save_qwen3_omni(folder: Path, size: int = 1, codes_per_frame: int | None = None) -> Path:
    """Saves a Qwen3-Omni checkpoint with a Thinker, a Talker and a vocoder."""
    from transformers import Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

    processor = processor_of("3")
    width = 64 * size
    token_id = processor.tokenizer.convert_tokens_to_ids
    media = _media_config(processor, 13)
    codes_per_frame = codes_per_frame or min(4 * size, 16)  # The real model has 16.
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width // 2}
    experts |= {"norm_topk_prob": True}
    thinker: dict[str, Any] = {
        "text_config": _decoder(width, 3 * size) | experts | {"vocab_size": _VOCABULARY},
        "audio_config": _audio_encoder(width) | {"downsample_hidden_size": 8},
        "vision_config": _vision_encoder(width)
        | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        | {"image_size": 64, "apply_vit_abs_pos_embed": True},  # Only vLLM reads these.
    }
    thinker["text_config"]["rope_parameters"]["mrope_interleaved"] = True  # Also for vLLM.
    talker = {
        "text_config": _decoder(48 * size, 2 * size)
        | experts
        | {"shared_expert_intermediate_size": width},
        "code_predictor_config": _decoder(48 * size, 2, sections=False)
        | {"num_code_groups": codes_per_frame},
        "num_code_groups": codes_per_frame,
        "thinker_hidden_size": width,
        "accept_hidden_layer": 2,
        "spatial_merge_size": 2,
        "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
        "codec_pad_id": 2148,
        "codec_bos_id": 2149,
        "codec_eos_token_id": 2150,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
    }
    vocoder = {"hidden_size": 32 * size, "intermediate_size": width, "decoder_dim": width}
    vocoder |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    settings: dict[str, Any] = {
        "thinker_config": thinker | media,
        "talker_config": talker | media,
        "code2wav_config": vocoder | {"num_quantizers": codes_per_frame},
        "im_start_token_id": token_id("<|im_start|>"),
        "im_end_token_id": token_id("<|im_end|>"),
        "tts_pad_token_id": token_id("<tts_pad>"),
        "tts_bos_token_id": token_id("<tts_text_bos>"),
        "tts_eos_token_id": token_id("<tts_text_eod>"),
        **{f"{role}_token_id": token_id(role) for role in ("system", "user", "assistant")},
    }
    model = _seeded(Qwen3OmniMoeForConditionalGeneration, Qwen3OmniMoeConfig(**settings))
    model.talker.codec_head.weight[_QWEN3_CODES:] = 0
    model.code2wav.decoder[-1].conv.weight *= 0.01  # Loud, and not clipped.
    return _save(folder, model, processor)


def save_qwen2_5_omni(folder: Path, size: int = 1) -> Path:
    """Saves a Qwen2.5-Omni checkpoint with a Thinker, a Talker, a vocoder and two speakers."""
    from transformers import Qwen2_5OmniConfig, Qwen2_5OmniForConditionalGeneration

    processor = processor_of("2.5")
    width = 64 * size
    token_id = processor.tokenizer.convert_tokens_to_ids
    media = _media_config(processor, 25)
    for medium in ("audio", "image", "video"):
        media[f"{medium}_token_index"] = media.pop(f"{medium}_token_id")
    thinker = {
        "text_config": _decoder(width, 3 * size)
        | {"vocab_size": _VOCABULARY, "tie_word_embeddings": False},
        "audio_config": _audio_encoder(width),
        "vision_config": _vision_encoder(width) | {"fullatt_block_indexes": [1]},
    }
    talker = _decoder(48 * size, 2 * size) | {
        "embedding_size": width,
        "tts_text_pad_token_id": token_id("<tts_pad>"),
        "tts_text_start_token_id": token_id("<tts_text_bos>"),
        "tts_text_end_token_id": token_id("<tts_text_eod>"),
    }
    dit = {
        "hidden_size": 32 * size,
        "num_hidden_layers": 3,
        "num_attention_heads": 2 * size,
        "head_dim": _HEAD_SIZE,
        "look_ahead_layers": [1],
        "look_backward_layers": [0, 2],
        "enc_channels": [8, 8, 8],
        "enc_kernel_sizes": [5, 3, 1],
        "enc_dilations": [1, 2, 1],
        **dict.fromkeys(("emb_dim", "enc_dim", "enc_attention_channels", "enc_se_channels"), 16),
    }
    bigvgan = {"upsample_initial_channel": width, "resblock_kernel_sizes": [7]}
    bigvgan |= {"resblock_dilation_sizes": [[1, 3, 5]]}
    settings: dict[str, Any] = {
        "thinker_config": thinker | media,
        "talker_config": talker | media,
        "token2wav_config": {"dit_config": dit, "bigvgan_config": bigvgan},
    }
    model = _seeded(Qwen2_5OmniForConditionalGeneration, Qwen2_5OmniConfig(**settings))
    model.talker.codec_head.weight[_QWEN25_CODES:] = 0
    model.token2wav.code2wav_bigvgan_model.conv_post.weight *= 0.02 / size
    _save(folder, model, processor)
    generator = torch.Generator().manual_seed(1)
    speakers = {
        name: {
            "bos_token": _VOCABULARY - 1 - index,
            "cond": torch.randn(1, 192, generator=generator),
            "ref_mel": torch.randn(1, 400, 80, generator=generator),
        }
        for index, name in enumerate(("Ethan", "Chelsie"))
    }
    torch.save(speakers, folder / "spk_dict.pt")
    return folder


def _decoder(width: int, layers: int, sections: bool = True) -> dict[str, Any]:
    # The base is small, so that even the slowest section of the rotary embedding turns visibly.
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 100.0}
    return {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // _HEAD_SIZE,
        "num_key_value_heads": width // _HEAD_SIZE // (2 if width % 64 == 0 else 3),
        "head_dim": _HEAD_SIZE,
        "rope_parameters": rope | ({"mrope_section": [4, 2, 2]} if sections else {}),
    }


def _audio_encoder(width: int) -> dict[str, Any]:
    shape = {"d_model": 32, "encoder_ffn_dim": 32, "encoder_attention_heads": 2}
    return shape | {"encoder_layers": 1, "output_dim": width}


def _vision_encoder(width: int) -> dict[str, Any]:
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    return shape | {"depth": 2, "out_hidden_size": width}


def _media_config(processor: Any, positions_per_second: int) -> dict[str, Any]:
    tokenizer = processor.tokenizer
    return {
        "audio_token_id": tokenizer.audio_token_id,
        "image_token_id": tokenizer.image_token_id,
        "video_token_id": tokenizer.video_token_id,
        "audio_start_token_id": tokenizer.audio_bos_token_id,
        "audio_end_token_id": tokenizer.audio_eos_token_id,
        "vision_start_token_id": tokenizer.vision_bos_token_id,
        "vision_end_token_id": tokenizer.vision_eos_token_id,
        "position_id_per_seconds": positions_per_second,
        "seconds_per_chunk": 2,
    }


def _seeded(model_class: Any, config: Any) -> Any:
    """Returns a model whose layers keep their input's scale, so every input shows in the output."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(config).eval().requires_grad_(False)
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 1:
                    weight += torch.randn_like(weight) * (0.02 if name == "bias" else 0.1)
                elif isinstance(module, torch.nn.Embedding):
                    weight.normal_()
                else:
                    inputs = weight[0].numel() if name == "weight" else weight.shape[-1]
                    weight.normal_(std=inputs**-0.5)
        for name, weight in model.named_parameters():
            if name.endswith(("q_proj.weight", "q_norm.weight")):
                weight *= 2  # Uniform attention would hide the positions.
    return model


def _save(folder: Path, model: Any, processor: Any) -> Path:
    model.thinker.lm_head.weight[processor.tokenizer.pad_token_id :] = 0  # The special tokens.
    shard_bytes = sum(weight.nbytes for weight in model.parameters()) // 3
    model.save_pretrained(folder, max_shard_size=shard_bytes)
    processor.save_pretrained(folder)
    return folder


def load_stock(folder: Path) -> Any:
    """Loads transformers' whole model, for its own `generate`."""
    from transformers import AutoModelForMultimodalLM

    model: Any = AutoModelForMultimodalLM.from_pretrained(folder)
    # Qwen3's Talker looks for this in the wrong place, given both a picture and a sound.
    model.talker.config.audio_config = model.thinker.config.audio_config
    return model


def stock_inputs(processor: Any, messages: list[Any], **media: list[Any]) -> Any:
    """Returns the processor's inputs for a chat. `media` may have `images`, and 16 kHz `audio`."""
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=text, return_tensors="pt", **media)


def stock_generate(model: Any, inputs: Any, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the answer's tokens and its waveform, given what the processor made."""
    arguments = dict(inputs)
    if "pixel_values" in arguments:  # Qwen2.5's would pass them to its Talker, which refuses.
        arguments["thinker_pixel_values"] = arguments.pop("pixel_values")
    if hasattr(model, "token2wav"):
        # transformers 5.25 drops a mask with no padding, and Qwen2.5's Talker then leaves out the
        # codec's start marks and the pictures' positions. One masked token keeps them.
        for name in ("input_ids", "attention_mask"):
            arguments[name] = torch.nn.functional.pad(arguments[name], (1, 0))
    tokens, waveform = model.generate(**arguments, **options)
    return tokens[0, arguments["input_ids"].shape[1] :], waveform.flatten()
