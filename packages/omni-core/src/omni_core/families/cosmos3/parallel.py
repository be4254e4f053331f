"""Says how Cosmos3's tokens and its branches of guidance are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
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
