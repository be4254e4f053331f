"""Gives the ROCm platform's defaults."""

from omni_core.plugin import Default

DEFAULTS = {
    "dtype": Default(
        "bfloat16", "it keeps float32's range; a Radeon before RDNA 3 lacks it, and gets float16"
    ),
    "enable_prefix_caching": Default(False, "vLLM-Omni ships its ROCm deployments without it"),
    "graph_capture": Default(False, "transposed convolutions break the capture"),
    "enforce_eager.vocoder": Default(True, "a vocoder's transposed convolutions break capture"),
    "kernel_order": Default(
        ("rocm.aiter", "rocm.flash_attn", "triton.attention", "rocm.sdpa", "rocm.math"),
        "AMD's own kernels come first; math is slow, but right on every GPU",
    ),
}
