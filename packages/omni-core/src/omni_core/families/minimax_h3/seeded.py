"""Seeded MiniMax-H3 checkpoints and FastH3 adapters, in the real layouts."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from omni_core.bench.families.cases import Case, Functions
from omni_core.runtime.omni import Omni
from omni_core.stages.diffusion.batching import Batch

_SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_ADAPTER = "fasth3/adapter_model.safetensors"
FASTH3 = {
    "format": "fastvideo-lora-v2",
    "finetuned_model": "FastVideo/FastVideo-FastH3-4-step-Preview-v1",
    "base_model": "MiniMaxAI/MiniMax-H3",
}


def save(folder: Path, width: int = 32, layers: int = 2, references: bool = True) -> Path:
    """diffusers' layout. `width` and `layers` size the denoiser and the video decoder."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = _encoder() | _autoencoders(width, layers)
        for name in ("transformer", "transformer_ref")[: 1 + references]:
            parts[name] = _transformer(width, layers)
            for block in parts[name].transformer_blocks:  # Or one keyframe would hardly count.
                block.attn.to_v.weight.data *= 16
                block.attn.norm_q.weight.data *= 4
        for part in parts.values():
            for weight in part.parameters() if isinstance(part, torch.nn.Module) else ():
                if weight.squeeze().dim() <= 1:  # Norms, biases and gates start as constants.
                    weight.data += 0.1 * torch.randn_like(weight)
    parts["scheduler"], parts["audio_scheduler"] = map(diffusers.MiniMaxH3Scheduler, (12.0, 3.0))
    index: dict[str, Any] = {
        "_class_name": "MiniMaxH3ModularPipeline",
        "_blocks_class_name": "MiniMaxH3Blocks",
        "canvas_short_edge": 32,
        "canvas_max_pixels": 32 * 64,
        "reference_image_short_edge": 32,
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        kind = [type(part).__module__.partition(".")[0], type(part).__name__]
        where = {"pretrained_model_name_or_path": str(folder), "subfolder": name}
        index[name] = [*kind, {"type_hint": kind, **where}]
    (folder / "modular_model_index.json").write_text(json.dumps(index))
    return folder


def _encoder() -> dict[str, Any]:
    vocabulary = {token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), *_SPECIAL])}
    library: Any = transformers
    tokenizer = library.Qwen2Tokenizer(vocabulary, [], extra_special_tokens=_SPECIAL[1:])
    patches = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 2**24}}
    processor = library.Qwen3VLProcessor(
        library.Qwen2VLImageProcessor(**patches),
        tokenizer,
        library.Qwen3VLVideoProcessor(**patches),
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.1}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    text = {"vocab_size": len(vocabulary), "num_hidden_layers": 52, "rope_parameters": rope}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 16}
    names = ("vision_start", "vision_end", "image", "video")
    config = library.Qwen3VLConfig(
        text_config=sizes | heads | text,
        vision_config=sizes | vision | {"deepstack_visual_indexes": [0]},
        **{f"{n}_token_id": vocabulary[t] for n, t in zip(names, _SPECIAL[1:], strict=True)},
    )
    model = library.Qwen3VLForConditionalGeneration(config)
    return {"text_encoder": model, "tokenizer": tokenizer, "processor": processor}


def _autoencoders(width: int, layers: int) -> dict[str, Any]:
    def statistics(channels: int) -> dict[str, list[float]]:
        mean, spread = torch.randn(channels) / 4, 0.5 + torch.rand(channels)
        return {"latents_mean": mean.tolist(), "latents_std": spread.tolist()}

    video = diffusers.AutoencoderKLMiniMaxH3(
        block_out_channels=(32, 32, 32, 64),
        layers_per_block=1,
        spatial_downsample_factors=(2, 2, 2, 2),
        temporal_downsample_factors=(2, 2, 1, 1),
        decoder_num_layers=layers,
        decoder_num_attention_heads=2,
        decoder_attention_head_dim=width // 2,
        **statistics(24),
    )
    audio = diffusers.AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        encoder_rates=(20, 40),
        latent_dim=32,
        decoder_dim=4,
        decoder_rates=(2, 400),
        decoder_kernel_sizes=(4, 800),
        **statistics(32),
    )
    return {"vae": video, "audio_vae": audio}


def _transformer(width: int, layers: int) -> Any:
    return diffusers.MiniMaxH3Transformer3DModel(
        num_attention_heads=max(width // 64, 2),
        attention_head_dim=min(width // 2, 64),
        hidden_size=width,
        ffn_dim=2 * width,
        num_layers=layers,
        num_refiner_layers=1,
        text_dim=16,
        **dict.fromkeys(["freq_dim", "time_embed_hidden_dim", "time_embed_dim"], 16),
        rope_freq_dim=2,
    )


def adapter_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Factors for the blocks' matrices, and whole differences for norms and the output."""
    weights = load_file(folder / "transformer/diffusion_pytorch_model.safetensors")
    shapes: dict[str, tuple[int, ...]] = {}
    for name, weight in weights.items():
        layer, _, kind = name.rpartition(".")
        if "blocks" in layer and weight.dim() == 2:
            shapes[f"{layer}.lora_A.weight"] = 2, weight.shape[1]
            shapes[f"{layer}.lora_B.weight"] = len(weight), 2
        if "norm" in layer or layer == "proj_out" or layer.endswith("to_q"):
            shapes[f"{layer}.diff{'_b' * (kind == 'bias')}"] = weight.shape
    generator = torch.Generator().manual_seed(1)
    return {
        key: torch.randn(shape, generator=generator) / 2 / math.sqrt(max(shape))
        for key, shape in sorted(shapes.items())
    }


def save_adapter(file: Path, tensors: dict[str, torch.Tensor], **changes: str | None) -> Path:
    """`changes` are to its metadata. None takes a key out."""
    marks = {"low_rank": ".lora_", "diff": ".diff", "set_weight": ".set_weight"}
    counts = {f"{n}_tensors": str(sum(m in key for key in tensors)) for n, m in marks.items()}
    file.parent.mkdir(exist_ok=True)
    save_file(tensors, file, {k: v for k, v in {**FASTH3, **counts, **changes}.items() if v})
    return file


def stock(folder: Path, adapter: Path | None = None) -> Any:
    """diffusers has no FastH3, so here it is fused and scheduled in the plainest way."""
    pipeline = diffusers.MiniMaxH3ModularPipeline.from_pretrained(str(folder))
    pipeline.load_components(
        [own.name for own in folder.iterdir() if own.name in pipeline.components]
    )
    pipeline.__class__ = type("ShortClips", (type(pipeline),), {"min_duration": 0})
    if adapter is None:
        return pipeline
    tensors, weights = load_file(adapter), pipeline.transformer.state_dict()
    for key, tensor in tensors.items():
        layer = key.removesuffix(".weight").rpartition(".")[0]
        if "lora_B" not in key:
            change = tensors[key.replace("lora_A", "lora_B")] @ tensor if "lora" in key else tensor
            weights[f"{layer}.{'bias' if key.endswith('_b') else 'weight'}"] += change

    class FourSteps(diffusers.MiniMaxH3Scheduler):  # type: ignore[misc]
        def set_timesteps(self, steps: int, device: torch.device) -> None:
            super().set_timesteps(device=device, sigmas=[0.999, 0.749, 0.5, 0.25, 0])

    for name, shift in (("scheduler", 12.0), ("audio_scheduler", 3.0)):
        setattr(pipeline, name, FourSteps(shift, shift_provided_sigmas=True))
    return pipeline


def _stock_calls(omni: Omni) -> Functions:
    """The blocks, and the video decoder, which is called a clip at a time."""
    pipeline = omni._stage.pipeline
    return [(pipeline, "_run"), (pipeline.vae, "_decode_clip"), (pipeline.vae, "_blend")]


def _case(title: str, steps: int, is_fast: bool) -> Case:
    prompt = "A red fox runs through fresh snow at dawn."
    options = {"width": 128, "height": 96, "num_frames": 107, "num_inference_steps": steps}

    def write(folder: Path) -> None:
        save(folder, width=384, layers=4, references=False)
        save_adapter(folder / _ADAPTER, adapter_tensors(folder))

    def load(folder: Path) -> Callable[[], Any]:
        pipeline = stock(folder, folder / _ADAPTER if is_fast else None)

        def request() -> Any:
            state = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(0), **options)
            return state.videos[0], state.audio[0]

        return request

    def start(folder: Path, platform: str) -> Omni:
        lora = folder / _ADAPTER if is_fast else None
        return Omni(folder, platform=platform, dtype="float32", lora=lora)

    def ask(omni: Omni) -> Any:
        result: Any = omni.generate(prompt, seed=0, **options)[0]
        return list(result.video.frames), result.audio.waveform

    return Case(
        title=f"{title}, 128x96, 107 frames with sound",
        library="diffusers",
        save=write,
        stock=load,
        open=start,
        ask=ask,
        inside=_stock_calls,
        outside=lambda omni: [(Batch, "send")],
        rounds=3,
    )


CASES = (_case("MiniMax-H3, 8 steps", 8, False), _case("FastH3, 4 steps", 4, True))
