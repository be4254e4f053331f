"""Gives the CUDA platform's defaults. The kernel orders follow published figures, not ours."""

from omni_core.plugin import Default

# FlashAttention-3 is listed first even where it cannot run, so that `explain` says why it did not.
_CUDNN_BEFORE_TRITON = ("cuda.fa3", "cuda.cudnn", "triton.attention", "cuda.flash")
_ON_BLACKWELL = Default(_CUDNN_BEFORE_TRITON, "only cuDNN is tuned for Blackwell")

DEFAULTS = {
    "dtype": Default(
        "bfloat16", "it keeps float32's range; a GPU before Ampere lacks it, and gets float16"
    ),
    "enable_prefix_caching": Default(True, "vLLM's CUDA kernels support it"),
    "graph_capture": Default(True, "short kernels finish faster than Python can launch them"),
    "kernel_order": Default(
        ("cuda.fa3", "triton.attention", "cuda.flash", "cuda.cudnn"),
        "before Hopper, and on desktop GPUs, cuDNN gains little and is slow to plan each new shape",
    ),
    "kernel_order.sm_90": Default(
        _CUDNN_BEFORE_TRITON,
        "FlashAttention-3 and cuDNN use Hopper's instructions; flash SDPA does not",
    ),
    "kernel_order.sm_100": _ON_BLACKWELL,
    "kernel_order.sm_103": _ON_BLACKWELL,
}
