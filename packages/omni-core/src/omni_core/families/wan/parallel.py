"""Says how Wan's tokens and its branches of guidance are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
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
