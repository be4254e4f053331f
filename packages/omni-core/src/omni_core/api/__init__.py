"""The contracts between the core and its backends. The names below are public."""

from omni_core.api.answers import TokenLogprob, ToolCall
from omni_core.api.attention import Attention, AttentionShape, KeyIntervals, Packing
from omni_core.api.block_sparse import BlockSparseAttention
from omni_core.api.chunked_attention import chunked_attention_kernel
from omni_core.api.connector import Connector
from omni_core.api.convolution import Convolution, ConvolutionShape, GroupNorm, RmsNorm
from omni_core.api.cores import Cores
from omni_core.api.decoding import CacheLayout, DecodingSizes, PagedAttention, PagedBatch
from omni_core.api.experts import Experts
from omni_core.api.formats import Fp8Format, Int8Format, Nvfp4Format
from omni_core.api.fused import GroupNormSilu, RmsNormalization, Rope, ScaledResidual, SwiGlu
from omni_core.api.gguf_format import GgufFormat
from omni_core.api.graph_group import GraphGroup
from omni_core.api.graphs import Captured, compiled
from omni_core.api.kernel import OPERATORS, Kernel, KernelSelector, Limits, Problem
from omni_core.api.linear import InputNorm, Linear, Projection
from omni_core.api.memory import MemoryEstimate
from omni_core.api.offload import ComponentSize, OffloadEstimate, OffloadOptions, OffloadStrategy
from omni_core.api.platform import Platform
from omni_core.api.provenance import Provenance
from omni_core.api.stage import (
    Actions,
    Audio,
    Chunk,
    Embedding,
    Emitter,
    Notice,
    Picture,
    Preview,
    Progress,
    Request,
    Segment,
    Stage,
    StageSetup,
    StageSpec,
    StageWrapper,
    Tensors,
    Text,
    Transcript,
    Video,
    Word,
)
from omni_core.api.vae import VaeDecode, VaeEncode, VaeGeometry, VaeShape
from omni_core.api.weights import QuantizedWeight, TensorLayout, WeightFormat
from omni_core.internals.pipeline_traits import PipelineTraits
from omni_core.options.http import Counts, LocalOnly, ServerLength, ServerRange, Upload
from omni_core.options.model import Options, option
from omni_core.plugin import InputError, OmniError

__all__ = [
    "OPERATORS",
    "Actions",
    "Attention",
    "AttentionShape",
    "Audio",
    "BlockSparseAttention",
    "CacheLayout",
    "Captured",
    "Chunk",
    "ComponentSize",
    "Connector",
    "Convolution",
    "ConvolutionShape",
    "Cores",
    "Counts",
    "DecodingSizes",
    "Embedding",
    "Emitter",
    "Experts",
    "Fp8Format",
    "GgufFormat",
    "GraphGroup",
    "GroupNorm",
    "GroupNormSilu",
    "InputError",
    "InputNorm",
    "Int8Format",
    "Kernel",
    "KernelSelector",
    "KeyIntervals",
    "Limits",
    "Linear",
    "LocalOnly",
    "MemoryEstimate",
    "Notice",
    "Nvfp4Format",
    "OffloadEstimate",
    "OffloadOptions",
    "OffloadStrategy",
    "OmniError",
    "Options",
    "Packing",
    "PagedAttention",
    "PagedBatch",
    "Picture",
    "PipelineTraits",
    "Platform",
    "Preview",
    "Problem",
    "Progress",
    "Projection",
    "Provenance",
    "QuantizedWeight",
    "Request",
    "RmsNorm",
    "RmsNormalization",
    "Rope",
    "ScaledResidual",
    "Segment",
    "ServerLength",
    "ServerRange",
    "Stage",
    "StageSetup",
    "StageSpec",
    "StageWrapper",
    "SwiGlu",
    "TensorLayout",
    "Tensors",
    "Text",
    "TokenLogprob",
    "ToolCall",
    "Transcript",
    "Upload",
    "VaeDecode",
    "VaeEncode",
    "VaeGeometry",
    "VaeShape",
    "Video",
    "WeightFormat",
    "Word",
    "chunked_attention_kernel",
    "compiled",
    "option",
]
