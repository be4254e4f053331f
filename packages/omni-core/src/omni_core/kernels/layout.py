"""Gives attention inputs the strides and alignment that a kernel declares."""

import math

from torch import Tensor

from omni_core.api import Limits


def laid_out(tensor: Tensor, limits: Limits) -> Tensor:
    """Returns the tensor if a kernel with these limits can read it, and otherwise a dense copy."""
    # `is_contiguous` ignores the strides of dimensions of size one; kernels may not.
    sample, token, head, channel = tensor.stride()
    if limits.views:
        fits = channel == 1
    else:
        _, length, heads, dim = tensor.shape
        fits = (sample, token, head, channel) == (length * heads * dim, heads * dim, dim, 1)
    if fits and limits.segments:  # Vendors' copy engines refuse a stride of zero.
        fits = 0 not in (sample, token, head)
    if fits and limits.alignment > 1:
        common_stride = math.gcd(sample, token, head) * tensor.itemsize
        fits = math.gcd(tensor.data_ptr(), common_stride) % limits.alignment == 0
    return tensor if fits else tensor.new_empty(tensor.shape).copy_(tensor)
