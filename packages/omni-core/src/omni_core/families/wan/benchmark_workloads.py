"""Supplies Wan's transformer to omni's own suites for offload, the plan and Ulysses."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni_core.bench.offload import OffloadWorkload
from omni_core.bench.plan import PlanWorkload, one_word_tokenizer
from omni_core.bench.scaling.ulysses import UlyssesWorkload

_TEXT_WIDTH = 1024
_HEAD_SIZE = 128
_CHANNELS = 16
_PATCH = 2
"""A token is a square of this many latents on each side."""
_TIMESTEP = 500


def _transformer(heads: int, layers: int) -> Any:
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    return WanTransformer3DModel(
        num_attention_heads=heads, ffn_dim=512 * heads, num_layers=layers, text_dim=_TEXT_WIDTH
    ).eval()


def _load_transformer(folder: Path) -> Any:
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel.from_pretrained(folder)


def _step(model: Any, tokens: int, device: torch.device) -> Callable[[], Tensor]:
    generator = torch.Generator().manual_seed(0)
    side = _PATCH * math.isqrt(tokens)
    video = torch.randn(1, _CHANNELS, 1, side, side, generator=generator).to(device, model.dtype)
    text = torch.randn(1, 77, _TEXT_WIDTH, generator=generator).to(device, model.dtype)
    timestep = torch.tensor([_TIMESTEP], device=device)
    return lambda: model(video, timestep, text).sample


# 2.05 GB in float32.
OFFLOAD = OffloadWorkload(
    build=_transformer,
    load=_load_transformer,
    step=_step,
    pipeline_class="WanPipeline",
    heads=8,
    layers=30,
)


def _save_pipelines(folder: Path) -> None:
    import diffusers
    import transformers

    t5 = transformers.UMT5Config(vocab_size=32_000, d_model=_TEXT_WIDTH, d_ff=4096, num_heads=16)
    pipeline = diffusers.WanPipeline(
        tokenizer=one_word_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(t5),
        transformer=_transformer(OFFLOAD.heads, OFFLOAD.layers),
        vae=diffusers.AutoencoderKLWan(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    pipeline.save_pretrained(folder / "wan")
    pipeline.to(torch.bfloat16).save_pretrained(folder / "wan-bfloat16")


PLAN = PlanWorkload(
    save=_save_pipelines,
    pipeline_class="WanPipeline",
    options={"prompt": "a", "width": 256, "height": 256, "num_frames": 9, "guidance_scale": 1.0},
    deployments=[
        ("wan", {"offload": "none"}),
        ("wan", {"offload": "module"}),
        ("wan", {"offload": "layer"}),
        ("wan", {"max_memory": "1GiB"}),
        ("wan-bfloat16", {"offload": "none"}),
        ("wan-bfloat16", {"max_memory": "2GiB"}),
    ],
)


def _model_and_inputs(
    config: Mapping[str, int], latents: tuple[int, ...]
) -> tuple[Any, list[Tensor]]:
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(**config)
    text = torch.randn(1, 512, model.config.text_dim)
    return model, [torch.randn(1, _CHANNELS, *latents), torch.tensor([_TIMESTEP]), text]


def ulysses_workload(config: Mapping[str, int], latents: tuple[int, ...]) -> UlyssesWorkload:
    """Returns a transformer with this config, on latents of these frames, rows and columns."""
    tokens = math.prod(latents) // _PATCH**2
    width = _HEAD_SIZE * config["num_attention_heads"]
    return UlyssesWorkload(
        f"a {tokens:,}-token Wan transformer, {width:,} wide, {config['num_layers']} blocks",
        partial(_model_and_inputs, config, latents),
    )


# Wan 2.1 1.3B, with 2 of its 30 blocks, on 4,096 tokens.
ULYSSES = ulysses_workload(
    {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 2}, latents=(4, 64, 64)
)
