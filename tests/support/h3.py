"""Writes a tiny MiniMax-H3 in its makers' own layout, and compares results with diffusers'."""

import io
import json
import re
import shutil

import av
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from omni_core.api import Audio, Video
from omni_core.media.audio_writer import write_audio
from omni_core.media.video import write_video
from support import error

SMALL = {"width": 64, "height": 32, "num_frames": 22}
PROMPT = "a fox"
_WEIGHTS = "diffusion_pytorch_model.safetensors"
_TRANSFORMER = {
    "^transformer_blocks": "blocks",
    "refiner_blocks": "blocks",
    "^proj_in": "video_patch_proj",
    "^audio_proj_in": "audio_patch_proj",
    "^proj_out": "final_layer.video_out",
    "^audio_proj_out": "final_layer.audio_out",
    "^context_embedder": "condition_proj",
    "linear_1": "proj_in",
    "linear_2": "proj_out",
    "^norm_out.norm": "final_layer.norm",
    "^norm_out.linear": "final_layer.adaln_proj.linear",
    "norm_([qk])": r"\1_norm",
    "to_out.0": "out_proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
    "to_q": "qkv_proj",
}
_VAE = {
    r"down_blocks.(\d).resnets": r"down.\1.block",
    r"down_blocks.(\d).downsamplers.0": r"down.\1.downsample",
    "conv_shortcut": "nin_shortcut",
    "proj_in": "x_embedder",
    "to_out.0": "to_out",
    "net.0.proj": "w1",
    "net.2": "w2",
    "to_q": "to_qkv",
}


def picture(seed, size=(64, 32)):
    noise = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(noise).resize(size)


def save_references(folder):
    """A picture, a video of 30 frames a second with sound, and a sound."""
    files = [folder / name for name in ("a.png", "b.mp4", "c.wav")]
    waves = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 32000)).astype(np.float32)
    stereo, mono = (Audio(sample=0, waveform=w, sample_rate=32000) for w in np.split(waves, [2]))
    picture(0).save(files[0])
    write_video(Video(sample=0, frames=[*map(picture, range(30))], fps=30), stereo, files[1])
    write_audio(mono, files[2])
    return files


def described(mp4):
    """Its width, height and frames, once it has passed for what MiniMax-H3's files must be."""
    with av.open(io.BytesIO(mp4)) as container:
        (video,), (audio,) = container.streams.video, container.streams.audio
        assert (video.codec.name, video.pix_fmt, video.average_rate) == ("h264", "yuv420p", 24)
        assert (audio.codec.name, audio.sample_rate, audio.layout.name) == ("aac", 32000, "stereo")
        assert abs(audio.duration * audio.time_base - video.frames / 24) < 0.05
        assert max(abs(block.to_ndarray()).max() for block in container.decode(audio)) > 1e-3
        return video.width, video.height, video.frames


def mp4_of(result, folder):
    return result.save(folder / "clip.mp4")[0].read_bytes()


def expected(pipeline, seed=1, **inputs):
    generator = torch.Generator().manual_seed(seed)
    state = pipeline(prompt=PROMPT, generator=generator, **inputs)
    return np.stack(state.videos[0]), state.audio[0].numpy()


def made(result, sample=0):
    return np.stack(list(result.videos[sample].frames)), result.audios[sample].waveform


def agree(ours, theirs):
    """The pictures are within a level, and the sound within 0.001%."""
    levels = np.abs(ours[0].astype(int) - theirs[0]).max()
    return levels <= 1 and error(torch.from_numpy(ours[1]), torch.from_numpy(theirs[1])) < 1e-5


def _native(file, names):
    tensors, converted = load_file(file), {}
    for key, tensor in tensors.items():
        if ".to_q." in key:
            heads = [tensors[key.replace("to_q", f"to_{letter}")].chunk(2) for letter in "qkv"]
            tensor = torch.cat([projection[head] for head in range(2) for projection in heads])
        if "net.0.proj" in key:
            tensor = tensor.roll(len(tensor) // 2, 0)
        for pattern, name in names.items():
            key = re.sub(pattern, name, key)
        if not re.search(r"\.to_[kv]\.", key):
            converted[key] = tensor
    return converted


def _write(folder, name, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def save_native(source, root):
    def config(name):
        return json.loads((source / name / "config.json").read_text())

    index = json.loads((source / "modular_model_index.json").read_text())
    canvas = {key: value for key, value in index.items() if isinstance(value, int)}
    for partition, denoiser in (("FL2VA", "transformer"), ("Ref2VA", "transformer_ref")):
        home, shifts = root / partition, {"video": 12.0, "audio": 3.0}
        native_index = {"partition": partition.lower(), "sigma_shift_scales": shifts}
        _write(
            home,
            "model_index.json",
            {"_class_name": "MiniMaxH3Pipeline", "_minimax_h3": native_index} | canvas,
        )
        for name in ("text_encoder", "tokenizer", "processor"):
            shutil.copytree(source / name, home / name)

        sizes = {"hidden_size": 32, "num_layers": 2, "token_refiner_num_layers": 1}
        sizes |= {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_hidden_size": 64}
        sizes |= {"latents_dim": 24, "audio_latents_dim": 32, "patch_size": [1, 2, 2]}
        sizes |= {"text_dim": 16, "timestep_input_dim": 16, "time_embed_hidden_size": 16}
        sizes |= {"time_embed_dim": 16, "adaln_out_features": 576, "rope_inv_freq_len": 2}
        _write(home / "transformer", "config.json", {"_class_name": "MiniMaxH3DiTModel"} | sizes)
        tensors = _native(source / denoiser / _WEIGHTS, _TRANSFORMER)
        tensors["rope.inv_freq"] = torch.ones(2)
        for shard in (0, 1):
            file = home / f"transformer/model-0000{shard + 1}-of-00002.safetensors"
            save_file(dict(list(tensors.items())[shard::2]), file)

        clips = {"vae_clip_length": 17, "vae_token_drop": 3}
        statistics = ("latents_mean", "latents_std")
        _write(home / "video_vae", "config.json", clips | {k: config("vae")[k] for k in statistics})
        decoder = {"num_layers": 2, "heads": 2, "dim_head": 16, "rope_theta": 100.0}
        sizes = {"ch": 32, "ch_mult": [1, 1, 1, 2], "num_res_blocks": 1, "z_channels": 24}
        sizes |= {"space_down": [2] * 4, "time_down": [2, 2, 1, 1], "padding_mode": "reflect"}
        sizes["vit_decoder_kwargs"] = decoder | {"rope_dim_ratio": 0.75}
        _write(home / "video_vae/source", "config.json", sizes)
        tensors = _native(source / "vae" / _WEIGHTS, _VAE) | {"decoder.mask_token": torch.zeros(1)}
        save_file(tensors, home / "video_vae/source/model.safetensors")

        audio = config("audio_vae")
        _write(home / "audio_vae", "config.json", {key: audio[key] for key in statistics})
        sizes = {key: audio[key] for key in audio if key.endswith(("_dim", "_rates"))}
        sizes |= {"sample_rate": 32000, "vae_latent_channels": 32}
        _write(home / "audio_vae", "metadata.json", {"metadata": {"kwargs": sizes}})
        shutil.copy(source / "audio_vae" / _WEIGHTS, home / "audio_vae/model.safetensors")
    return root
