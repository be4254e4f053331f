"""Says how Stable Diffusion's guidance, and version 3's tokens and layers, are divided."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.tensor_plans import (
    COLWISE,
    ROWWISE,
    ROWWISE_SPLIT_INPUT,
    TensorPlan,
    styled,
)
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

TENSOR_PLANS = {
    "JointTransformerBlock": TensorPlan(
        layers=styled(COLWISE, "*.to_q", "*.to_k", "*.to_v", "*.net.0.proj")
        | styled(COLWISE, "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
        | styled(ROWWISE, "*.to_out.0", "attn.to_add_out", "*.net.2")
        | styled(ROWWISE_SPLIT_INPUT, "norm1.linear", "norm1_context.linear"),
        counts=("attn.heads", "attn2.heads"),
    ),
}
