"""The work of the memory suites. Each function loads what it needs, and returns what to time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import Request
from omni_core.integrations.optimize import optimize
from omni_core.runtime.omni import CommandOmni
from omni_core.vae.method import Room
from omni_core.vae.tiled import tiled_of

TILE = 256
EXACT_ROOM = 320 * 2**20
"""What exact tiling may use of 400 MiB of free memory, which is about what those tiles take."""
VAE = "stabilityai/sd-vae-ft-mse"
_WIDTH = 1024
Run = Callable[[], Any]


def transformer(heads: int = 8, layers: int = 30) -> Any:
    """Wan's architecture. By default, 2.05 GB in float32."""
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    return WanTransformer3DModel(
        num_attention_heads=heads, ffn_dim=512 * heads, num_layers=layers, text_dim=_WIDTH
    ).eval()


def step(model: Any, tokens: int, device: torch.device) -> Callable[[], Tensor]:
    generator, side = torch.Generator().manual_seed(0), 2 * int(tokens**0.5)
    video, text = (
        torch.randn(shape, generator=generator).to(device, model.dtype)
        for shape in ((1, 16, 1, side, side), (1, 77, _WIDTH))
    )
    timestep = torch.tensor([500], device=device)
    return lambda: model(video, timestep, text).sample


def save_transformer(folder: Path) -> int:
    model = transformer()
    model.save_pretrained(folder / "transformer")
    return sum(weight.nbytes for weight in model.parameters())


def denoise(folder: Path, contender: str, tokens: int, platform: str) -> Run:
    from diffusers import WanTransformer3DModel

    model, cpu = WanTransformer3DModel.from_pretrained(folder / "transformer"), torch.device("cpu")
    if contender == "diffusers":
        disk = str(folder / f"groups-{tokens}")
        model.enable_group_offload(cpu, cpu, num_blocks_per_group=1, offload_to_disk_path=disk)
    else:
        optimize(model, platform=platform, offload="layer" if contender == "omni" else None)
    return step(model, tokens, cpu)


def _scene(width: int, height: int) -> Tensor:
    """Textured discs of all sizes over each other: a standard model of photographs' statistics."""
    torch.manual_seed(0)
    picture = torch.zeros(1, 3, height, width)
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    radii = (torch.rand(width * height // 400) + 1e-4).rsqrt().mul(4).sort(descending=True).values
    for radius in radii:
        top, left, *colour = torch.rand(6)
        inside = (y - top * height) ** 2 + (x - left * width) ** 2 < radius**2
        picture[0, :, inside] = (1.2 * colour[3] + 0.6 * torch.stack(colour[:3]) - 0.9)[:, None]
    for cell in (2, 8, 32, 128):
        noise = torch.randn(1, 1, height // cell, width // cell)
        picture += 0.06 * functional.interpolate(noise, (height, width), mode="bicubic")
    return picture.clamp(-1, 1)


def _vae() -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(VAE, use_safetensors=True)


def save_latents(folder: Path, width: int, height: int, platform: str) -> None:
    latents = optimize(_vae(), platform=platform).encode(_scene(width, height)).latent_dist.mean
    np.save(folder / "latents.npy", latents.numpy())


def decode(folder: Path, contender: str, platform: str) -> Run:
    vae, latents = _vae(), torch.from_numpy(np.load(folder / "latents.npy"))
    if contender.startswith("diffusers"):
        vae.use_tiling, vae.tile_sample_min_size, vae.tile_latent_min_size = True, TILE, TILE // 8
    if contender != "diffusers":
        tiling = {"omni": True, "omni, approximate": {"tile": TILE}}.get(contender)
        optimize(vae, platform=platform, vae_tiling=tiling)
    exact = tiled_of(vae) if contender == "omni" else None
    if exact:
        exact.set_room(Room(usable=0, reserve=0))
    vae.decode(latents[..., :40, :2])  # Reads the weights, and makes the tiler's first-use check.
    if exact:
        exact.set_room(Room(usable=EXACT_ROOM, reserve=0))
    return lambda: vae.decode(latents).sample


def save_pipelines(folder: Path) -> None:
    """Seeded weights, and a tokenizer of one word."""
    import diffusers
    import transformers

    tokenizer = transformers.CLIPTokenizer(
        vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[], model_max_length=77
    )
    t5 = transformers.UMT5Config(vocab_size=32_000, d_model=_WIDTH, d_ff=4096, num_heads=16)
    wan = diffusers.WanPipeline(
        tokenizer=tokenizer,
        text_encoder=transformers.UMT5EncoderModel(t5),
        transformer=transformer(),
        vae=diffusers.AutoencoderKLWan(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    wan.save_pretrained(folder / "wan")
    wan.to(torch.bfloat16).save_pretrained(folder / "wan-bfloat16")
    del wan
    clip = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12
    )
    diffusers.StableDiffusionPipeline(
        vae=_vae(),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "stable-diffusion")


def generate(model: str, settings: dict[str, Any], options: dict[str, Any]) -> Run:
    """As `omni generate` does. The function returns the plan."""
    options = dict(options, num_inference_steps=2)
    n, prompt = options.pop("n", 1), options.pop("prompt", None)
    omni = CommandOmni(model, settings, Request(seed=0, n=n, options=options))

    def run() -> dict[str, Any]:
        omni.generate(prompt, n=n, seed=0, **options)
        plan = omni._stage.plan
        assert plan is not None
        return {"expected_bytes": plan.peak, "offload": plan.offload.mode, "tile": plan.tile}

    return run
