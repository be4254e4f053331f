"""The kernel contract: an implementation of one operator, and which calls it can take."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from omni_core.api.decoding import CacheLayout

OPERATORS = (
    "attention",
    "block_sparse_attention",
    "convolution",
    "linear",
    "paged_attention",
    "experts",
    "rms_norm",
    "rope",
    "swiglu",
    "scaled_residual",
    "group_norm_silu",
    "vae_decode",
    "vae_encode",
)
"""The operators that a kernel may implement. A platform with a kernel for any other is refused."""


class Problem(NamedTuple):
    """A Problem describes a call by all that kernel selection may depend on.

    Read its fields by name, since later versions may add more.
    """

    operator: str
    device_type: str
    dtype: torch.dtype
    features: frozenset[str]
    """What the call needs beyond the operator's plain form. Each operator lists its own, and any
    may have "gradients", "autocast", "mixed_dtypes" and "tracing" (tensor subclasses, or a tracer
    that records torch operations)."""
    shape: Any
    """An `AttentionShape`, a `BlockSparseShape`, a `ConvolutionShape`, a `VaeShape`, or the shape
    of a fused operator's input."""
    prefers_invariance: bool = False
    """Whether a kernel that is `batch_invariant` should be chosen over a faster one."""
    cache_layout: CacheLayout | None = None
    """That of a "paged_attention" call's KV cache. None while the cache has yet to be made."""
    context: int = 0
    """The most keys that a sequence can have in that call's block table."""
    is_decode: bool = False
    """Whether each sequence of that call has one new token."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Limits declare which calls a kernel can take.

    A dtype or feature that is not declared here is not supported.
    """

    dtypes: Collection[torch.dtype]
    features: Collection[str] = ()
    architectures: Collection[str] | None = None
    """None for every architecture of the platform."""
    max_head_dim: int = 0
    """The largest head size. An attention kernel must declare it."""
    head_dim_multiple: int = 1
    views: bool = False
    """An attention kernel takes views whose last dimension is dense. Otherwise the core makes
    its inputs contiguous."""
    alignment: int = 1
    """Bytes. The core copies attention inputs whose address or strides are not multiples."""
    segments: bool = False
    """The attention kernel never reads `Attention.intervals`. Each of its calls is full, causal
    from the bottom right, or masked, and every row sees a key. It may still declare the feature
    "intervals", and the core then cuts spans and padding into several such calls."""
    packed: bool = False
    """A kernel with `segments` also takes a `Packing`, so samples that differ share a launch."""
    batch_invariant: bool = False
    """A linear kernel rounds each row alike whatever the other rows are. The text engine prefers
    such a kernel even where it is `slower`, so that a batch never changes an answer."""
    cache_layout: CacheLayout = field(default_factory=CacheLayout)
    """The KV cache that a paged attention kernel takes. The text engine makes its cache so."""
    capturable: bool = True
    """False if the kernel waits for the device, or depends on `PagedBatch.host_lengths`. A decode
    step that calls such a kernel is never captured as a graph."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A Kernel is a platform's implementation of one operator."""

    name: str
    operator: str
    """One of `OPERATORS`. The kernel's function takes an `Attention` for "attention", and
    otherwise the call class that has this `operator`."""
    load: Callable[[], Callable[[Any], torch.Tensor]]
    """Returns the function, which must leave its inputs alone, and whose output must outlive later
    calls."""
    limits: Limits
    declines: Callable[[Problem], str | None] | None = None
    """Gives a reason to refuse a problem that `limits` cannot express."""
    slower: Callable[[Problem], str | None] | None = None
    """Gives a reason why the next kernel is faster. Ignored when this one is chosen by name."""
    approximate: bool = False
    """An approximate kernel runs only when it is chosen by name."""
    proven: bool = False
    """It has passed its tests on this kind of hardware. Otherwise the core compares it with the
    reference on first use, and stops using it if they differ."""


class KernelSelector(Protocol):
    """Runs operators on one platform's best kernels. A stage finds one in its `StageSetup`."""

    def apply(self, call: Any) -> torch.Tensor:
        """Runs a call, such as an `RmsNormalization`, on the best kernel that takes it.

        It takes every operator's call class but `Attention`, for which there is `omni_core.attend`.
        """
