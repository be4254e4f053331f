"""Gives attention inputs the strides and alignment that a kernel declares."""

from torch import Tensor

from omni_core.api import Limits


def laid_out(tensor: Tensor, limits: Limits) -> Tensor:
    """Returns the tensor if a kernel with these limits can read it, and otherwise a dense copy."""
    # `is_contiguous` ignores the strides of dimensions of size one; kernels may not.
    strides = tensor.stride()
    *outer, last = strides
    _, length, heads, dim = tensor.shape
    fits = last == 1 if limits.views else strides == (length * heads * dim, heads * dim, dim, 1)
    if fits and limits.segments:  # Vendors' copy engines refuse a stride of zero.
        fits = 0 not in outer
    if fits and limits.alignment > 1:
        size = tensor.element_size()
        offsets = (tensor.data_ptr(), *(stride * size for stride in outer))
        fits = not any(offset % limits.alignment for offset in offsets)
    return tensor if fits else tensor.new_empty(tensor.shape).copy_(tensor)
