"""Recognizes a device's lack of memory, which most of its libraries report only in words."""

import re

import torch

from omni_core.plugin.errors import OmniError

# Runtimes say "out of memory", and math libraries give the name of a status.
_WORDING = re.compile(
    r"out[ _]?of[ _]?(device_)?memory|status_?alloc_?failed|device_allocation_failed",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error says that the device had no room.

    Only torch's allocator raises `torch.OutOfMemoryError`. A library that allocates for itself, to
    make a handle or to load a kernel, raises a plain RuntimeError.
    """
    if isinstance(error, torch.OutOfMemoryError):
        return True
    # omni's own errors may quote a request, whose words say nothing about the device.
    is_from_library = isinstance(error, RuntimeError) and not isinstance(error, OmniError)
    return is_from_library and _WORDING.search(str(error)) is not None
