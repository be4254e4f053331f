"""States how the diffusers pipelines that have no family take video and sound."""

import math
import re
from typing import Any

import numpy as np
import torch
from PIL import Image

from omni_core.api import InputError
from omni_core.internals.media_traits import MediaTraits, VideoArgument
from omni_core.internals.pipeline_traits import declared_traits
from omni_core.plugin.errors import summarize

_SKYREELS_OVERLAP = 17  # Its makers' choice. diffusers has no default, and fails without one.
_SKYREELS_WINDOW = 97
_FRAMEPACK_WINDOW = 9
_CHRONOEDIT_FRAMES = 5


def media_traits_of(pipeline: Any) -> MediaTraits:
    """Returns what is stated about a pipeline or its class, by its family or else here."""
    pipeline_class = pipeline if isinstance(pipeline, type) else type(pipeline)
    declared = declared_traits(pipeline_class).media
    if declared is not None:
        return declared
    for pattern, traits in _STOCK_TRAITS.items():
        if re.fullmatch(pattern, pipeline_class.__name__):
            return traits
    return MediaTraits()


def _tensor(frames: list[Image.Image]) -> torch.Tensor:
    """Returns [1, frames, channels, height, width], from 0 to 1."""
    pixels = np.stack([np.atleast_3d(np.asarray(frame)) for frame in frames])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)[None] / 255


def _channels_first(frames: list[Image.Image]) -> torch.Tensor:
    return _tensor(frames).transpose(1, 2)


def _easyanimate_mask(frames: list[Image.Image]) -> torch.Tensor:
    return (_channels_first(frames) >= 0.5) * 255.0


def _extend_skyreels(pipeline: Any, arguments: dict[str, Any]) -> None:
    """It returns its input, and then `num_frames` more, where omni counts the whole result."""
    arguments.setdefault("overlap_history", _SKYREELS_OVERLAP)
    overlap, video = arguments["overlap_history"], arguments["video"]
    if not isinstance(video, list) or not isinstance(overlap, int):
        return
    if len(video) < overlap:
        raise InputError(
            f"This model goes on from a video's last {overlap} frames, and this one has "
            f"{len(video)}. Give a longer one, or lower `overlap_history`."
        )
    if "num_frames" not in arguments:
        return
    if arguments["num_frames"] <= len(video):
        raise InputError(
            f"The result begins with the video's {len(video)} frames. Ask for more than that."
        )
    step = pipeline.vae_scale_factor_temporal
    more = max(arguments["num_frames"] - len(video), overlap + step)
    arguments["num_frames"] = math.ceil((more - 1) / step) * step + 1
    arguments.setdefault("base_num_frames", min(arguments["num_frames"], _SKYREELS_WINDOW))


def _count_framepack_sections(pipeline: Any, arguments: dict[str, Any]) -> None:
    """It divides `num_frames` by one length of section, and then makes sections of another."""
    window = arguments.get("latent_window_size", _FRAMEPACK_WINDOW)
    if "num_frames" not in arguments or not isinstance(window, int) or window < 1:
        return
    step = pipeline.vae_scale_factor_temporal
    sections = max(math.ceil((arguments["num_frames"] - 1) / (window * step)), 1)
    made = sections * window * step + 1
    if "last_image" in arguments and arguments["num_frames"] != made:
        raise InputError(
            f"To end on `last_image`, this model makes {window * step}n + 1 frames. Try {made}."
        )
    arguments["num_frames"] = sections * ((window - 1) * step + 1)


def _allow_for_dropped_frames(pipeline: Any, arguments: dict[str, Any]) -> None:
    """The checkpoints that concatenate their picture's latents drop the first latent frame."""
    drops = pipeline.transformer.config.image_condition_type == "latent_concat"
    if drops and "num_frames" in arguments:
        arguments["num_frames"] += pipeline.vae_scale_factor_temporal


def _check_chronoedit_length(pipeline: Any, arguments: dict[str, Any]) -> None:
    frames = arguments.get("num_frames", _CHRONOEDIT_FRAMES)
    if frames != _CHRONOEDIT_FRAMES and not arguments.get("enable_temporal_reasoning"):
        raise InputError(
            f"This model makes {_CHRONOEDIT_FRAMES} frames, unless `enable_temporal_reasoning` is "
            "true. Leave `num_frames` out."
        )


def _default_to_empty_negative_prompt(pipeline: Any, arguments: dict[str, Any]) -> None:
    """It fails on None, which is its own default."""
    if "negative_prompt_embeds" not in arguments:
        arguments.setdefault("negative_prompt", "")


def _check_camera_path(pipeline: Any, arguments: dict[str, Any]) -> None:
    """It shortens its video to the length of the camera's path."""
    poses, action, intrinsics = map(arguments.get, ("c2w", "action", "intrinsics"))
    if "num_frames" not in arguments or intrinsics is None or (poses is None) == (action is None):
        return
    asked = arguments["num_frames"]
    try:
        path, _ = pipeline.prepare_camera_trajectory(poses, action, intrinsics, asked)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"The camera's path is wrong ({summarize(error)}). Check it.") from error
    if len(path) != asked:
        raise InputError(
            f"The camera's path lasts {len(path)} frames. Lengthen it, or ask for that many."
        )


def _decode_allegro_in_tiles(pipeline: Any, arguments: dict[str, Any]) -> None:
    """Its VAE decodes only in tiles, and drops whatever the last whole tile does not reach."""
    vae = pipeline.vae
    vae.enable_tiling()
    dimensions = zip(("num_frames", "height", "width"), vae.kernel, vae.stride, strict=True)
    for name, tile, stride in dimensions:
        asked = arguments.get(name, tile)
        if asked < tile or (asked - tile) % stride:
            nearest = tile + max(round((asked - tile) / stride), 0) * stride
            raise InputError(f"This model's `{name}` must be {tile} + {stride}n. Try {nearest}.")


def _check_keyframes(pipeline: Any, arguments: dict[str, Any]) -> None:
    frames = arguments.get("conditioning_frames")
    places = arguments.get("controlnet_frame_indices", [0])
    if isinstance(frames, list) and isinstance(places, list) and len(frames) != len(places):
        raise InputError(
            f"There are {len(frames)} keyframes, and {len(places)} `controlnet_frame_indices`. "
            "Give the place of each keyframe in the result."
        )


def _check_ace_step_task(pipeline: Any, arguments: dict[str, Any]) -> None:
    sound = arguments.get("src_audio")
    if not torch.is_tensor(sound):
        return
    if arguments.get("task_type", "text2music") == "text2music":
        raise InputError(
            "Say what to do with the input sound: set `task_type` to cover, repaint, extract, lego "
            "or complete."
        )
    seconds = sound.shape[-1] / pipeline.sample_rate
    if arguments.get("audio_duration", 0) > seconds + 1 / pipeline.latents_per_second:
        raise InputError(
            f"This model's result is as long as its input, {seconds:.1f} s. Leave "
            "`audio_duration` out."
        )


def _stable_audio_seconds(pipeline: Any) -> float:
    samples: int = pipeline.transformer.config.sample_size * pipeline.vae.hop_length
    return float(samples / pipeline.vae.config.sampling_rate)


_STOCK_TRAITS = {
    "AllegroPipeline": MediaTraits(frame_step=1, prepare=_decode_allegro_in_tiles),
    "AnimateDiffPipeline": MediaTraits(siblings=["AnimateDiffVideoToVideoPipeline"]),
    "AnimateDiffSparseControlNetPipeline": MediaTraits(
        videos={"conditioning_frames": VideoArgument(role="keyframes")}, prepare=_check_keyframes
    ),
    "AnyFlow(FAR)?Pipeline": MediaTraits(
        videos={"video": VideoArgument(role="opening", pack=_tensor)}
    ),
    "ChronoEditPipeline": MediaTraits(prepare=_check_chronoedit_length),
    # Its VAE decodes an even number of latents to three frames too many.
    "CogVideoXPipeline": MediaTraits(siblings=["CogVideoXVideoToVideoPipeline"], frame_step=8),
    "CogVideoX.+Pipeline|ConsisIDPipeline": MediaTraits(frame_step=8),
    "EasyAnimate.*Pipeline": MediaTraits(
        videos={
            "video": VideoArgument(pack=_channels_first),
            "mask_video": VideoArgument(pack=_easyanimate_mask),
            "control_video": VideoArgument(pack=_channels_first),
            "control_camera_video": VideoArgument(pack=_channels_first),
            "ref_image": VideoArgument(role="keyframes", pack=_channels_first),
        },
        prepare=_default_to_empty_negative_prompt,
    ),
    "HunyuanVideoFramepackPipeline": MediaTraits(
        frame_step=1, overshoots=True, prepare=_count_framepack_sections
    ),
    "HunyuanVideoImageToVideoPipeline": MediaTraits(prepare=_allow_for_dropped_frames),
    "Kandinsky6SRPipeline": MediaTraits(
        enlargement=lambda arguments: arguments.get("resolution_scale", 2.25)
    ),
    "SanaWMPipeline": MediaTraits(crops_own_picture=True, prepare=_check_camera_path),
    "SkyReelsV2DiffusionForcing(ImageToVideo)?Pipeline": MediaTraits(
        siblings=["SkyReelsV2DiffusionForcingVideoToVideoPipeline"]
    ),
    "SkyReelsV2DiffusionForcingVideoToVideoPipeline": MediaTraits(
        videos={"video": VideoArgument(role="context")},
        frame_step=1,
        overshoots=True,
        prepare=_extend_skyreels,
    ),
    "TextToVideoSDPipeline": MediaTraits(siblings=["VideoToVideoSDPipeline"]),
    "AceStepPipeline": MediaTraits(batches_sound=False, prepare=_check_ace_step_task),
    "LongCatAudioDiTPipeline": MediaTraits(max_seconds=lambda pipeline: pipeline.max_wav_duration),
    "StableAudioPipeline": MediaTraits(max_seconds=_stable_audio_seconds),
    "StableAudio3Pipeline": MediaTraits(
        siblings=["StableAudio3AudioToAudioPipeline", "StableAudio3InpaintPipeline"]
    ),
}
