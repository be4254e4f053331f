"""Gives the Ascend platform's defaults."""

from omni_core.plugin import Default

DEFAULTS = {
    "dtype": Default(
        "bfloat16", "it keeps float32's range; the 310P and 910A lack it, and get float16"
    ),
    "enable_prefix_caching": Default(False, "vLLM-Omni ships its Ascend deployments without it"),
    "graph_capture": Default(False, "fusion attention cannot be captured"),
    "kernel_order": Default(
        ("npu.fusion_attention",), "SDPA fuses only some calls, and needs dense masks for spans"
    ),
}
