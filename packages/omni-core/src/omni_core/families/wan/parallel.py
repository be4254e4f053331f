"""Says how Wan's tokens, its layers and its branches of guidance are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.tensor_plans import (
    COLWISE,
    NORM_ACROSS_RANKS,
    ROWWISE,
    TensorPlan,
    styled,
)
from omni_core.distributed.ulysses_plans import UlyssesPlan, self_attention

ULYSSES_PLANS = {
    "WanTransformer3DModel": UlyssesPlan(
        processors=("WanAttnProcessor",),
        attention={"blocks.*.attn1": self_attention("hidden_states")},
    ),
}

CFG_PLANS = {
    "Wan(ImageToVideo)?Pipeline": CfgPlan(title="Wan", outputs_like=("hidden_states",)),
}

TENSOR_PLANS = {
    "WanAttention": TensorPlan(
        layers=styled(COLWISE, "to_q", "to_k", "to_v", "add_k_proj", "add_v_proj")
        | styled(NORM_ACROSS_RANKS, "norm_q", "norm_k", "norm_added_k")
        | styled(ROWWISE, "to_out.0"),
        counts=("heads",),
    ),
    "WanTransformerBlock": TensorPlan(layers={"ffn.net.0.proj": COLWISE, "ffn.net.2": ROWWISE}),
}
