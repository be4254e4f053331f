"""Says how the tokens of Flux and Flux 2, and Flux's guidance, are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.tensor_plans import ROWWISE_SPLIT_INPUT, TensorPlan, styled
from omni_core.distributed.ulysses_plans import UlyssesPlan, self_attention

_JOINT = self_attention("encoder_hidden_states", "hidden_states")
_ATTENTION = {"transformer_blocks.*.attn": _JOINT, "single_transformer_blocks.*.attn": _JOINT}

ULYSSES_PLANS = {
    "FluxTransformer2DModel": UlyssesPlan(processors=("FluxAttnProcessor",), attention=_ATTENTION),
    "Flux2Transformer2DModel": UlyssesPlan(
        processors=("Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor"),
        attention=_ATTENTION,
        refused_pipelines=("KleinKV",),  # It sets processors that pick tokens by position.
    ),
}

CFG_PLANS = {
    "Flux(Img2Img|Inpaint|Kontext)?Pipeline": CfgPlan(
        title="Flux", outputs_like=("hidden_states",)
    ),
}

# diffusers' own plan leaves the modulation whole, which is over a quarter of the weights.
TENSOR_PLANS = {
    "FluxTransformerBlock": TensorPlan(
        layers=styled(ROWWISE_SPLIT_INPUT, "norm1.linear", "norm1_context.linear")
    ),
    "FluxSingleTransformerBlock": TensorPlan(layers=styled(ROWWISE_SPLIT_INPUT, "norm.linear")),
}
