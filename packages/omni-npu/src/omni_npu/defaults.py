"""Gives the Ascend platform's defaults."""

from omni_core.plugin import Default

DEFAULTS = {
    "dtype": Default("bfloat16", "it runs on the cube units, and keeps float32's range"),
    "enable_prefix_caching": Default(False, "vLLM-Omni ships its Ascend deployments without it"),
    "graph_capture": Default(False, "fusion attention cannot be captured"),
    "kernel_order": Default(
        ("npu.fusion_attention",), "SDPA fuses only some calls, and needs dense masks for spans"
    ),
}
