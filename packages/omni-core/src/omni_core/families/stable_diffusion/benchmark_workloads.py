"""Supplies Stable Diffusion's models to omni's own suites for tiling and for the plan."""

from pathlib import Path

import torch

from omni_core.bench.plan import PlanWorkload, one_word_tokenizer

TRAINED_VAE = "stabilityai/sd-vae-ft-mse"


def _save_pipeline(folder: Path) -> None:
    import diffusers
    import transformers

    torch.manual_seed(0)
    clip = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12
    )
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL.from_pretrained(TRAINED_VAE, use_safetensors=True),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=one_word_tokenizer(),
        unet=diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "stable-diffusion")


PLAN = PlanWorkload(
    save=_save_pipeline,
    pipeline_class="StableDiffusionPipeline",
    options={"prompt": "a"},
    deployments=[
        ("stable-diffusion", {"offload": "none"}),
        ("stable-diffusion", {"max_memory": "1.5GiB"}),
    ],
)
