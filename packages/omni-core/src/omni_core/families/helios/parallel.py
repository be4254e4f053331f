"""Says how Helios's tokens and its branches of guidance are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.ulysses_plans import UlyssesPlan, self_attention

ULYSSES_PLANS = {
    # A block tells the history from the new chunk by position, so the model's own plan cuts the
    # tokens for each attention and feed-forward layer, and joins them again after it.
    "HeliosTransformer3DModel": UlyssesPlan(
        processors=("HeliosAttnProcessor",),
        attention={"blocks.*.attn1": self_attention("hidden_states")},
    ),
}

CFG_PLANS = {
    "Helios(Pyramid)?Pipeline": CfgPlan(title="Helios", outputs_like=("hidden_states",)),
}
