"""The picture models that read or plan their picture with a vision model of their own."""

import tempfile

import transformers
from diffusers.pipelines.deprecated.blip_diffusion.modeling_blip2 import Blip2QFormerModel

from sweep import text
from sweep.case import PROMPT, Case, picture
from sweep.cases.cosmos import COSMOS
from sweep.cases.picture_transformers import COGVIEW_BLOCKS
from sweep.cases.unets import LOST_CLASS
from sweep.parts import ENCODER, QWEN_VL_TEXT, VISION, Part, seeded


def blip_qformer():
    with tempfile.TemporaryDirectory() as folder:  # Otherwise it downloads BERT's tokenizer.
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat"]
        transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(
            folder
        )
        config = transformers.Blip2Config(
            vision_config=VISION,
            qformer_config={**ENCODER, "encoder_hidden_size": 32, "cross_attention_frequency": 1},
            num_query_tokens=16,
            tokenizer=folder,
        )
        return seeded(Blip2QFormerModel(config))


def glm_processor():
    marks = {
        "image_token": "<image>",
        "grid_bos_token": "<|vision_start|>",
        "grid_eos_token": "<|vision_end|>",
    }
    return transformers.GlmImageProcessor(
        transformers.GlmImageImageProcessor(),
        text.chat_tokenizer(extra_special_tokens=marks),
        chat_template=text.CHAT_TEMPLATE,
    )


_BLIP_MODULES = "pipelines.deprecated.blip_diffusion"
BLIP = Case(
    "BlipDiffusionPipeline",
    {
        "qformer": blip_qformer,
        "text_encoder": Part(f"{_BLIP_MODULES}.modeling_ctx_clip.ContextCLIPTextModel", **ENCODER),
        "image_processor": Part(
            f"{_BLIP_MODULES}.blip_image_processing.BlipImageProcessor",
            size={"height": 16, "width": 16},
        ),
        "scheduler": Part("PNDMScheduler", skip_prk_steps=True),
    },
    options={
        "reference_image": picture(),
        "source_subject_category": "cat",
        "target_subject_category": "cat",
        "prompt_reps": 1,
    },
    unloadable=LOST_CLASS,
    refused="calls a method that transformers 5 does not have",
    stock_fails="no attribute 'invert_attention_mask'",
)

CASES = [
    BLIP,
    BLIP.variant("BlipDiffusionControlNetPipeline", options={"condtioning_image": picture(1)}),
    Case(
        "GlmImagePipeline",
        {
            "processor": glm_processor,
            "vision_language_encoder": Part(
                "GlmImageForConditionalGeneration",
                text_config={
                    **QWEN_VL_TEXT,
                    "num_hidden_layers": 1,
                    "vision_vocab_size": 64,
                    "eos_token_id": None,
                },
                vision_config={
                    "depth": 1,
                    "hidden_size": 8,
                    "num_heads": 2,
                    "intermediate_size": 8,
                    "image_size": 32,
                },
                vq_config={"embed_dim": 8, "num_embeddings": 8, "latent_channels": 8},
            ),
            "transformer": Part(
                "GlmImageTransformer2DModel", **COGVIEW_BLOCKS, prior_vq_quantizer_codebook_size=64
            ),
            "vae": Part("AutoencoderKL", latents_mean=[0.1] * 4, latents_std=[1.5] * 4),
        },
        prompt=f'"{PROMPT}"',  # Its text encoder reads only what is quoted.
        options={"width": 64},
    ),
    COSMOS.variant(
        "Cosmos2TextToImagePipeline",
        parts={
            "vae": Part("AutoencoderKLWan"),
            "scheduler": Part("FlowMatchEulerDiscreteScheduler", use_karras_sigmas=True),
        },
        options={"num_frames": None},
    ),
]
