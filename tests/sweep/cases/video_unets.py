"""The video models that add a time axis to a UNet: AnimateDiff, Stable Video and their kin."""

from sweep.case import Case, clip, picture
from sweep.parts import IMAGE_VAE, UNET, Part

_FRAMES = {"num_frames": 3}
_FROM_VIDEO = {
    "input": clip(3),
    "input_name": "video",
    "options": {"num_frames": None, "strength": 0.5, "num_inference_steps": 4},
}
_UNET = Part("UNet2DConditionModel")
_MOTION = Part(
    "MotionAdapter",
    block_out_channels=UNET["block_out_channels"],
    motion_layers_per_block=1,
    motion_num_attention_heads=2,
    motion_norm_num_groups=2,
)
_SDXL_UNET = _UNET.but(
    cross_attention_dim=64,
    addition_embed_type="text_time",
    addition_time_embed_dim=4,
    projection_class_embeddings_input_dim=56,
)
_UNET_3D = {
    **UNET,
    "block_out_channels": (32, 32),
    "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
    "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
    "attention_head_dim": 8,
    "sample_size": 4,
}


def _images_as_frames(pipeline, arguments):
    return {"frames": pipeline(**arguments, output_type="np").images}


ANIMATEDIFF = Case(
    "AnimateDiffPipeline", {"unet": _UNET, "motion_adapter": _MOTION}, options=_FRAMES
)
MODELSCOPE = Case(
    "TextToVideoSDPipeline", {"unet": Part("UNet3DConditionModel", **_UNET_3D)}, options=_FRAMES
)
ZERO = Case(
    "TextToVideoZeroPipeline",
    {"requires_safety_checker": False},
    options={**_FRAMES, "num_inference_steps": 4, "t0": 1, "t1": 2},
    stock={"num_frames": None, "video_length": 3},
    call=_images_as_frames,
)

CASES = [
    ANIMATEDIFF,
    ANIMATEDIFF.variant("AnimateDiffPAGPipeline"),
    ANIMATEDIFF.variant("AnimateDiffSDXLPipeline", parts={"unet": _SDXL_UNET}),
    ANIMATEDIFF.variant("AnimateDiffVideoToVideoPipeline", **_FROM_VIDEO),
    ANIMATEDIFF.variant(
        "AnimateDiffControlNetPipeline", input=clip(3), input_name="conditioning_frames"
    ),
    ANIMATEDIFF.variant(
        "AnimateDiffVideoToVideoControlNetPipeline",
        input=clip(3),
        input_name="video",
        options={**_FROM_VIDEO["options"], "conditioning_frames": clip(3, 1)},
    ),
    ANIMATEDIFF.variant(
        "AnimateDiffSparseControlNetPipeline",
        parts={
            "controlnet": Part(
                "SparseControlNetModel",
                **{**UNET, "down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion")},
                motion_num_attention_heads=2,
            )
        },
        input=clip(2),
        input_name="conditioning_frames",
        options={"controlnet_frame_indices": [0, 2]},
    ),
    ANIMATEDIFF.variant(
        "PIAPipeline", parts={"motion_adapter": _MOTION.but(conv_in_channels=9)}, input=picture()
    ),
    MODELSCOPE,
    MODELSCOPE.variant("VideoToVideoSDPipeline", **_FROM_VIDEO),
    ZERO.variant("TextToVideoZeroPipeline", unloadable="safety_checker"),
    ZERO.variant(
        "TextToVideoZeroSDXLPipeline", parts={"unet": _SDXL_UNET, "add_watermarker": False}
    ),
    Case(
        "I2VGenXLPipeline",
        None,
        refused="it reads a part of CLIP that transformers 5 does not have",
    ),
    Case(
        "StableVideoDiffusionPipeline",
        {
            "vae": Part(
                "AutoencoderKLTemporalDecoder",
                down_block_types=IMAGE_VAE["down_block_types"],
                block_out_channels=(32,) * 4,
            ),
            "unet": Part(
                "UNetSpatioTemporalConditionModel",
                down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
                up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
                block_out_channels=(32, 32),
                addition_time_embed_dim=4,
                projection_class_embeddings_input_dim=12,
                layers_per_block=1,
                cross_attention_dim=32,
                num_attention_heads=2,
                sample_size=4,
            ),
            "image_encoder": Part("CLIPVisionModelWithProjection", image_size=224, patch_size=56),
            "scheduler": Part("EulerDiscreteScheduler", prediction_type="v_prediction"),
        },
        input=picture(),
        options=_FRAMES,
    ),
]
