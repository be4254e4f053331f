"""Wan, and the video models that share its VAE and the layout of its transformer."""

import numpy as np
import torch

from sweep.case import Case, clip, mask, picture
from sweep.parts import Part

_BLOCKS = {
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "text_dim": 32,
    "ffn_dim": 32,
    "num_layers": 2,
}
_FROM_PICTURE = {"in_channels": 36, "image_dim": 32, "added_kv_proj_dim": 24}
_UNIPC = Part(
    "UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3
)
_PICTURE_ENCODER = {
    "image_encoder": Part("CLIPVisionModel"),
    "image_processor": Part("CLIPImageProcessor"),
}
_SHORT_PROMPT = {"max_sequence_length": 16}
_VIDEO = {"input": clip(5), "input_name": "video"}


def _transformer(kind, **changes):
    return {"transformer": Part(f"{kind}Transformer3DModel", **{**_BLOCKS, **changes})}


def _animate_transformer():
    model = Part(
        "WanAnimateTransformer3DModel",
        **_BLOCKS,
        **_FROM_PICTURE,
        motion_encoder_channel_sizes={"4": 8, "8": 8, "16": 8},
        motion_encoder_size=16,
        motion_style_dim=8,
        motion_dim=4,
        motion_encoder_dim=16,
        face_encoder_hidden_dim=8,
        face_encoder_num_heads=2,
        inject_face_latents_blocks=2,
    )()
    for parameter in model.motion_encoder.parameters():  # Its layers scale their own weights down.
        torch.nn.init.normal_(parameter, std=1 if parameter.dim() > 1 else 0.01)
    return model


def as_tensor(frames):
    """Returns [1, frames, channels, height, width], from 0 to 1."""
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)[None] / 255


WAN = Case(
    "WanPipeline",
    {**_transformer("Wan"), "scheduler": _UNIPC},
    options={"num_frames": 5, **_SHORT_PROMPT},
)
SKYREELS = WAN.variant(
    "SkyReelsV2DiffusionForcingPipeline",
    parts=_transformer("SkyReelsV2", inject_sample_info=True),
    options={"num_frames": 9},
)
ANYFLOW = WAN.variant(
    "AnyFlowPipeline",
    parts={**_transformer("AnyFlow"), "scheduler": Part("FlowMapEulerDiscreteScheduler")},
    options={"num_frames": 13},
    stock={"video": as_tensor(clip(5))},
    **_VIDEO,
)
HELIOS = WAN.variant(
    "HeliosPipeline",
    parts={
        **_transformer("Helios", rope_dim=(4, 4, 4)),
        "scheduler": Part(
            "HeliosScheduler", stages=1, stage_range=[0, 1], use_dynamic_shifting=True
        ),
    },
    options={"num_frames": 33, "width": 32},
)

CASES = [
    WAN,
    WAN.variant(
        "WanImageToVideoPipeline",
        parts={**_transformer("Wan", **_FROM_PICTURE), **_PICTURE_ENCODER},
        input=picture(),
    ),
    WAN.variant(
        "WanVideoToVideoPipeline",
        options={"num_frames": None, "strength": 0.5, "num_inference_steps": 4},
        **_VIDEO,
    ),
    WAN.variant(
        "WanVACEPipeline",
        parts=_transformer("WanVACE", vace_layers=[0]),
        options={"mask": [mask()] * 5, "reference_images": [picture(1)], "conditioning_scale": 4.0},
        **_VIDEO,
    ),
    WAN.variant(
        "WanAnimatePipeline",
        parts={**_PICTURE_ENCODER, "transformer": _animate_transformer},
        input=picture(),
        options={
            "num_frames": None,
            "pose_video": clip(7, 1),
            "face_video": clip(7, 2, (16, 16)),
            "segment_frame_length": 5,
        },
    ),
    WAN.variant("LucyEditPipeline", parts=_transformer("Wan", in_channels=32), **_VIDEO),
    WAN.variant(
        "ChronoEditPipeline", parts=_transformer("ChronoEdit", **_FROM_PICTURE), input=picture()
    ),
    ANYFLOW,
    ANYFLOW.variant(
        "AnyFlowFARPipeline",
        parts=_transformer("AnyFlowFAR", chunk_partition=(1, 1, 2)),
        options={"width": 32},
        input=clip(5, size=(32, 32)),
        stock={"video": as_tensor(clip(5, size=(32, 32)))},
    ),
    WAN.variant("SkyReelsV2Pipeline", parts=_transformer("SkyReelsV2")),
    WAN.variant(
        "SkyReelsV2ImageToVideoPipeline",
        parts={**_transformer("SkyReelsV2", **_FROM_PICTURE), **_PICTURE_ENCODER},
        input=picture(),
    ),
    SKYREELS,
    SKYREELS.variant("SkyReelsV2DiffusionForcingImageToVideoPipeline", input=picture()),
    SKYREELS.variant(
        "SkyReelsV2DiffusionForcingVideoToVideoPipeline",
        options={"num_frames": 14, "overlap_history": 5},
        stock={"num_frames": 9, "base_num_frames": 9},
        note="`num_frames` counts the input too, with which the result begins.",
        **_VIDEO,
    ),
    HELIOS,
    HELIOS.variant(
        "HeliosPyramidPipeline",
        parts={"scheduler": Part("HeliosScheduler", use_dynamic_shifting=True, gamma=0.3)},
        options={
            "width": 64,
            "height": 64,
            "guidance_scale": 1.0,
            "pyramid_num_inference_steps_list": [1, 1, 1],
        },
    ),
]
