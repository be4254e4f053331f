"""Says how Qwen-Image's tokens, its layers and its branches of guidance are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.tensor_plans import ROWWISE_SPLIT_INPUT, TensorPlan, styled
from omni_core.distributed.ulysses_plans import Cut, UlyssesPlan, self_attention

ULYSSES_PLANS = {
    "QwenImageTransformer2DModel": UlyssesPlan(
        processors=("QwenDoubleStreamAttnProcessor2_0",),
        attention={
            "transformer_blocks.*.attn": self_attention("encoder_hidden_states", "hidden_states")
        },
        cuts={"transformer_blocks.*": {"modulate_index": Cut(1)}},  # The text's mask stays whole.
        resizes_mask=True,
    ),
}

CFG_PLANS = {
    "QwenImage(Img2Img|Inpaint|Edit|EditPlus)?Pipeline": CfgPlan(
        title="Qwen-Image", outputs_like=("hidden_states",)
    ),
}

# diffusers' own plan leaves the modulation whole, which is a third of the weights.
TENSOR_PLANS = {
    "QwenImageTransformerBlock": TensorPlan(
        layers=styled(ROWWISE_SPLIT_INPUT, "img_mod.1", "txt_mod.1")
    ),
}
