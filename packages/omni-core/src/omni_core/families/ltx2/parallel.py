"""Says how LTX-2's tokens and its branches of guidance are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.ulysses_plans import (
    WHOLE,
    AttentionCall,
    Cut,
    UlyssesPlan,
    self_attention,
)

_ROTARY_TABLES = {0: Cut(-2), 1: Cut(-2)}

ULYSSES_PLANS = {
    # Only the video is split.
    "LTX2VideoTransformer3DModel": UlyssesPlan(
        processors=("LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor"),
        attention={
            "transformer_blocks.*.attn1": self_attention("hidden_states"),
            "transformer_blocks.*.video_to_audio_attn": (
                AttentionCall(queries=(WHOLE,), keys=("hidden_states",)),
            ),
        },
        cuts={
            "": {
                "hidden_states": Cut(1),
                "timestep": Cut(1, expected_dims=2),
                "video_keyframes_mask": Cut(1),
            },
            "rope": _ROTARY_TABLES,
            "cross_attn_rope": _ROTARY_TABLES,
        },
        resizes_mask=True,
        skip_argument="all_perturbed",  # Its guidance replaces some attention with its values.
    ),
}

CFG_PLANS = {
    "LTX2(ImageToVideo)?Pipeline": CfgPlan(
        title="LTX-2",
        batched_arguments=(
            "hidden_states",
            "audio_hidden_states",
            "encoder_hidden_states",
            "video_coords",
            "audio_coords",
            "audio_encoder_hidden_states",
            "encoder_attention_mask",
            "audio_encoder_attention_mask",
            "timestep",
            "audio_timestep",
            "sigma",
            "audio_sigma",
            "video_keyframes_mask",
        ),
        # Two more calls follow, for its other kinds of guidance.
        outputs_like=("hidden_states", "audio_hidden_states"),
        deferred_operations=("float", "mul", "sub"),
    ),
}
