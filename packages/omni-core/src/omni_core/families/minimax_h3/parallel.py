"""Says how MiniMax-H3's tokens are divided among ranks. It has no guidance to divide."""

from omni_core.distributed.ulysses_plans import UlyssesPlan, self_attention

ULYSSES_PLANS = {
    "MiniMaxH3Transformer3DModel": UlyssesPlan(
        processors=("MiniMaxH3AttnProcessor",),
        attention={"transformer_blocks.*.attn": self_attention("hidden_states")},
    ),
}
