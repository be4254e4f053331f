"""The contracts between the core and its backends. The names below are public."""

from omni_core.api.attention import Attention, AttentionShape, KeyIntervals
from omni_core.api.convolution import Convolution, ConvolutionShape, GroupNorm, RmsNorm
from omni_core.api.kernel import Kernel, Limits, Problem
from omni_core.api.offload import OffloadStrategy
from omni_core.api.platform import Platform
from omni_core.api.stage import Audio, Chunk, Picture, Progress, Request, Stage, Video
from omni_core.api.vae import VaeGeometry
from omni_core.plugin import InputError, OmniError

__all__ = [
    "Attention",
    "AttentionShape",
    "Audio",
    "Chunk",
    "Convolution",
    "ConvolutionShape",
    "GroupNorm",
    "InputError",
    "Kernel",
    "KeyIntervals",
    "Limits",
    "OffloadStrategy",
    "OmniError",
    "Picture",
    "Platform",
    "Problem",
    "Progress",
    "Request",
    "RmsNorm",
    "Stage",
    "VaeGeometry",
    "Video",
]
