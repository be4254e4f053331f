"""Gives the Intel GPU platform's defaults."""

from omni_core.plugin import Default

DEFAULTS = {
    "dtype": Default(
        "bfloat16", "it keeps float32's range; a GPU without matrix engines gets float16"
    ),
    "enable_prefix_caching": Default(False, "vLLM-Omni ships its XPU deployments without it"),
    "graph_capture": Default(False, "torch 2.8, which IPEX needs, has no XPU graphs"),
    "kernel_order": Default(
        ("xpu.flash", "xpu.sdpa", "xpu.ipex"), "Intel has discontinued IPEX, so it comes last"
    ),
}
