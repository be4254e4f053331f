"""Says how much memory a plan leaves unused, since its figures are only estimates."""

import math

_SHARE = 0.05
_LEAST_ON_A_DEVICE = 2**30
_LARGEST_SHARE = 0.25


def margin(capacity: float, is_accelerator: bool) -> int:
    """Returns the bytes to leave unused, out of so many.

    An accelerator loses memory that no estimate sees, to its allocator's fragmentation and to its
    libraries' workspaces, and much of that does not shrink with the device. A CPU's estimates were
    measured with the allocator's slack in them, so there the share is enough.
    """
    if math.isinf(capacity):
        return 0
    least = min(_LEAST_ON_A_DEVICE, _LARGEST_SHARE * capacity) if is_accelerator else 0
    return int(max(_SHARE * capacity, least))
