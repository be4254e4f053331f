"""Says how Z-Image's tokens, its layers and its branches of guidance are divided among ranks."""

from omni_core.distributed.cfg_plans import CfgPlan
from omni_core.distributed.tensor_plans import (
    COLWISE,
    ROWWISE,
    ROWWISE_SPLIT_INPUT,
    TensorPlan,
    styled,
)
from omni_core.distributed.ulysses_plans import Cut, Join, UlyssesPlan, self_attention

_BLOCK_CUTS = {"freqs_cis": Cut(1), "noise_mask": Cut(1)}

ULYSSES_PLANS = {
    # The tokens are cut twice: for the refiner, and again once the caption's have joined them.
    "ZImageTransformer2DModel": UlyssesPlan(
        processors=("ZSingleStreamAttnProcessor",),
        attention={
            "noise_refiner.*.attention": self_attention("x"),
            "layers.*.attention": self_attention("x"),
        },
        cuts={
            "noise_refiner.0": {"x": Cut(1)},
            "noise_refiner.*": _BLOCK_CUTS,
            "noise_refiner.-1": Join(1),
            "layers.0": {"x": Cut(1)},
            "layers.*": _BLOCK_CUTS,
            "all_final_layer.*": {"noise_mask": Cut(1)},
            "all_final_layer.*.linear": Join(1),
        },
        joined_stream="x",
    ),
}

CFG_PLANS = {
    "ZImage(Img2Img|Inpaint)?Pipeline": CfgPlan(
        title="Z-Image", batched_arguments=("x", "t", "cap_feats"), batches_are_lists=True
    ),
}

TENSOR_PLANS = {
    "ZImageTransformerBlock": TensorPlan(
        layers=styled(COLWISE, "attention.to_q", "attention.to_k", "attention.to_v")
        | styled(COLWISE, "feed_forward.w1", "feed_forward.w3")
        | styled(ROWWISE, "attention.to_out.0", "feed_forward.w2")
        | styled(ROWWISE_SPLIT_INPUT, "adaLN_modulation.0"),
        counts=("attention.heads",),
    ),
}
