"""Saves seeded MiniMax-H3 checkpoints and FastH3 adapters, in the real layouts."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

_SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_VIDEO_SHIFT = 12.0
_AUDIO_SHIFT = 3.0
_ADAPTER_RANK = 2
FASTH3 = {
    "format": "fastvideo-lora-v2",
    "finetuned_model": "FastVideo/FastVideo-FastH3-4-step-Preview-v1",
    "base_model": "MiniMaxAI/MiniMax-H3",
}
_DENOISER_FILE = "transformer/diffusion_pytorch_model.safetensors"
_EIGHT_STEPS = {
    "schema_version": "fasth3-inference-contract-v1",
    "task": "t2av",
    "dmd_denoising_steps": [999, 874, 749, 624, 500, 375, 250, 125],
    "video_scheduler_shift": 10.0,
    "audio_scheduler_shift": 3.0,
    "guidance_scale": 1.0,
    "attention_backend": "VIDEO_SPARSE_ATTN_H3",
    "vsa_sparsity": 0.8,
    "vsa_tile_size": 64,
}


def save(folder: Path, width: int = 32, layers: int = 2, references: bool = True) -> Path:
    """Saves a checkpoint in diffusers' layout.

    `width` and `layers` size the denoiser and the video decoder. `references` adds the second
    denoiser, which works from reference media.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        components = _encoder() | _autoencoders(width, layers)
        for name in ("transformer", "transformer_ref") if references else ("transformer",):
            components[name] = _transformer(width, layers)
            # With attention at its usual scale, a keyframe would hardly affect the output.
            for block in components[name].transformer_blocks:
                block.attn.to_v.weight.data *= 16
                block.attn.norm_q.weight.data *= 4
        for component in components.values():
            if isinstance(component, torch.nn.Module):
                _perturb_constants(component)
    components["scheduler"] = diffusers.MiniMaxH3Scheduler(_VIDEO_SHIFT)
    components["audio_scheduler"] = diffusers.MiniMaxH3Scheduler(_AUDIO_SHIFT)
    index: dict[str, Any] = {
        "_class_name": "MiniMaxH3ModularPipeline",
        "_blocks_class_name": "MiniMaxH3Blocks",
        "canvas_short_edge": 32,
        "canvas_max_pixels": 32 * 64,
        "reference_image_short_edge": 32,
    }
    for name, component in components.items():
        component.save_pretrained(folder / name)
        type_hint = [type(component).__module__.partition(".")[0], type(component).__name__]
        location = {"pretrained_model_name_or_path": str(folder), "subfolder": name}
        index[name] = [*type_hint, {"type_hint": type_hint, **location}]
    (folder / "modular_model_index.json").write_text(json.dumps(index))
    return folder


def _perturb_constants(model: torch.nn.Module) -> None:
    for weight in model.parameters():
        if weight.squeeze().dim() <= 1:  # Norms, biases and gates start as constants.
            weight.data += 0.1 * torch.randn_like(weight)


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
    media_ids = {
        f"{name}_token_id": vocabulary[token]
        for name, token in zip(names, _SPECIAL[1:], strict=True)
    }
    config = library.Qwen3VLConfig(
        text_config=sizes | heads | text,
        vision_config=sizes | vision | {"deepstack_visual_indexes": [0]},
        **media_ids,
    )
    model = library.Qwen3VLForConditionalGeneration(config)
    return {"text_encoder": model, "tokenizer": tokenizer, "processor": processor}


def _autoencoders(width: int, layers: int) -> dict[str, Any]:
    def statistics(channels: int) -> dict[str, list[float]]:
        mean = torch.randn(channels) / 4
        spread = 0.5 + torch.rand(channels)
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
    """Returns factors for the blocks' matrices, and whole differences for norms and the output."""
    weights = load_file(folder / _DENOISER_FILE)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, weight in weights.items():
        layer, _, parameter = name.rpartition(".")
        if "blocks" in layer and weight.dim() == 2:
            shapes[f"{layer}.lora_A.weight"] = _ADAPTER_RANK, weight.shape[1]
            shapes[f"{layer}.lora_B.weight"] = len(weight), _ADAPTER_RANK
        if "norm" in layer or layer == "proj_out" or layer.endswith("to_q"):
            suffix = "diff_b" if parameter == "bias" else "diff"
            shapes[f"{layer}.{suffix}"] = weight.shape
    generator = torch.Generator().manual_seed(1)
    return {
        key: torch.randn(shape, generator=generator) / 2 / math.sqrt(max(shape))
        for key, shape in sorted(shapes.items())
    }


def gate_tensors(folder: Path, suffix: str = "set_weight") -> dict[str, torch.Tensor]:
    """Returns the VSA gates of a checkpoint's blocks, named as in an adapter by default."""
    weights = load_file(folder / _DENOISER_FILE)
    generator = torch.Generator().manual_seed(2)
    gates = {}
    for name, weight in sorted(weights.items()):
        if name.startswith("transformer_blocks") and name.endswith("to_q.weight"):
            gate = torch.randn(weight.shape, generator=generator) / math.sqrt(weight.shape[1])
            gates[name.replace("to_q.weight", f"to_gate_compress.{suffix}")] = gate
    return gates


def save_student(base: Path, folder: Path, **changes: object) -> Path:
    """Saves a checkpoint like FastH3's 8-step V2. `changes` are to its fastvideo_inference.json."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("transformer_ref"))
    weights = load_file(base / _DENOISER_FILE) | gate_tensors(base, "weight")
    save_file(weights, folder / _DENOISER_FILE)
    (folder / "fastvideo_inference.json").write_text(json.dumps(_EIGHT_STEPS | changes))
    return folder


def save_adapter(file: Path, tensors: dict[str, torch.Tensor], **changes: str | None) -> Path:
    """Saves a FastH3 adapter. `changes` are to its metadata, where None takes a key out."""
    marks = {"low_rank": ".lora_", "diff": ".diff", "set_weight": ".set_weight"}
    metadata: dict[str, str | None] = dict(FASTH3)
    for name, mark in marks.items():
        metadata[f"{name}_tensors"] = str(sum(mark in key for key in tensors))
    metadata |= changes
    file.parent.mkdir(exist_ok=True)
    save_file(tensors, file, {key: value for key, value in metadata.items() if value})
    return file


def load_stock(folder: Path, adapter: Path | None = None) -> Any:
    """Loads diffusers' own pipeline. It does not know FastH3, so an adapter is applied here."""
    pipeline = diffusers.MiniMaxH3ModularPipeline.from_pretrained(str(folder))
    pipeline.load_components(
        [path.name for path in folder.iterdir() if path.name in pipeline.components]
    )
    # Lifts the minimum length of a clip, so that short ones can be compared.
    pipeline.__class__ = type("ShortClips", (type(pipeline),), {"min_duration": 0})
    if adapter is None:
        return pipeline
    tensors = load_file(adapter)
    weights = pipeline.transformer.state_dict()
    for key, tensor in tensors.items():
        layer, _, suffix = key.removesuffix(".weight").rpartition(".")
        if suffix == "lora_A":
            weights[f"{layer}.weight"] += tensors[key.replace("lora_A", "lora_B")] @ tensor
        elif suffix != "lora_B":
            weights[f"{layer}.bias" if suffix.endswith("_b") else f"{layer}.weight"] += tensor

    class FourSteps(diffusers.MiniMaxH3Scheduler):  # type: ignore[misc]
        def set_timesteps(self, steps: int, device: torch.device) -> None:
            super().set_timesteps(device=device, sigmas=[0.999, 0.749, 0.5, 0.25, 0])

    for name, shift in (("scheduler", _VIDEO_SHIFT), ("audio_scheduler", _AUDIO_SHIFT)):
        setattr(pipeline, name, FourSteps(shift, shift_provided_sigmas=True))
    return pipeline
