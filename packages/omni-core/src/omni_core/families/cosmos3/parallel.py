"""Says how Cosmos3's tokens, its layers and its branches of guidance are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.tensor_plans import COLWISE, ROWWISE, TensorPlan, styled
from omni_core.distributed.ulysses_plans import WHOLE, AttentionCall, Cut, Join, UlyssesPlan

ULYSSES_PLANS = {
    # Only the generated tokens are split. In the first call, the prompt attends to itself alone.
    "Cosmos3OmniTransformer": UlyssesPlan(
        processors=("Cosmos3AttnProcessor",),
        attention={
            "layers.*.self_attn": (
                AttentionCall(queries=(WHOLE,), keys=(WHOLE,)),
                AttentionCall(queries=("gen_seq",), keys=(WHOLE, "gen_seq")),
            )
        },
        cuts={
            "layers.0": {"gen_seq": Cut(0)},
            "layers.*": {"rotary_emb": (None, None, Cut(0), Cut(0))},
            "norm_moe_gen": Join(0),
        },
        joined_stream="gen_seq",
    ),
}

CFG_PLANS = {
    "Cosmos3OmniPipeline": CfgPlan(
        title="Cosmos3",
        outputs_like=("vision_tokens", "sound_tokens", "action_tokens"),
        deferred_operations=("mul", "zeros_like"),
    ),
}

TENSOR_PLANS = {
    "Cosmos3PackedMoTAttention": TensorPlan(
        layers=styled(COLWISE, "to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")
        | styled(ROWWISE, "to_out", "to_add_out"),
        counts=("num_attention_heads", "num_key_value_heads"),
    ),
    "Cosmos3VLTextMLP": TensorPlan(
        layers=styled(COLWISE, "gate_proj", "up_proj") | styled(ROWWISE, "down_proj")
    ),
}
