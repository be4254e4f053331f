"""Says how Stable Diffusion's guidance, and the tokens of version 3, are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.ulysses_plans import Cut, Join, UlyssesPlan, self_attention

ULYSSES_PLANS = {
    "SD3Transformer2DModel": UlyssesPlan(
        processors=("JointAttnProcessor2_0",),
        attention={
            "transformer_blocks.*.attn": self_attention("pos_embed", "context_embedder"),
            "transformer_blocks.*.attn2": self_attention("pos_embed"),
        },
        # The cuts are not at the first block, which skip-layer guidance may leave out.
        cuts={"pos_embed": {0: Cut(1)}, "context_embedder": {0: Cut(1)}, "proj_out": Join(1)},
        joined_stream="pos_embed",
    ),
}

CFG_PLANS = {
    "StableDiffusion(XL)?(Img2Img|Inpaint)?Pipeline": CfgPlan(
        title="Stable Diffusion 1, 2 and XL",
        batched_arguments=(
            "sample",
            "timestep",
            "encoder_hidden_states",
            "timestep_cond",
            "added_cond_kwargs",
        ),
    ),
    "StableDiffusion3(Img2Img|Inpaint)?Pipeline": CfgPlan(
        title="Stable Diffusion 3",
        batched_arguments=(
            "hidden_states",
            "timestep",
            "encoder_hidden_states",
            "pooled_projections",
        ),
    ),
}
