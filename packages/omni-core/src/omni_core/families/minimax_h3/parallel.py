"""Says how MiniMax-H3's tokens and layers are divided among ranks. It has no guidance."""

from omni_core.distributed.tensor_plans import COLWISE, TensorPlan
from omni_core.distributed.ulysses_plans import UlyssesPlan, self_attention

ULYSSES_PLANS = {
    "MiniMaxH3Transformer3DModel": UlyssesPlan(
        processors=("MiniMaxH3AttnProcessor",),
        attention={"transformer_blocks.*.attn": self_attention("hidden_states")},
    ),
}

# diffusers' own plan has the other layers. It does not know the gate that sparse attention adds.
TENSOR_PLANS = {"MiniMaxH3Attention": TensorPlan(layers={"to_gate_compress": COLWISE})}
