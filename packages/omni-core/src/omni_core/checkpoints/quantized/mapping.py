"""Maps a file into memory, and gives tensors that are views of its bytes."""

import math
import mmap
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from omni_core.api import InputError
from omni_core.weights.memory.pages import release


class MappedFile:
    """A MappedFile gives tensors whose pages leave this process when nothing uses them any more.

    So a matrix that is repacked, cast or moved to a device is not held twice.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except ValueError:
            raise damaged(path, "it is empty") from None
        except OSError as error:
            raise InputError(f"Could not read {path} ({error.strerror}). Check it.") from error

    def tensor(self, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """Returns the tensor that starts at this offset."""
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        view = np.frombuffer(self.bytes, np.uint8, size, offset)
        weakref.finalize(view, _release, self.bytes, offset, size).atexit = False
        stored = torch.from_numpy(view)
        if offset % dtype.itemsize:
            stored = stored.clone()
        return stored.view(dtype).view(shape)


def damaged(path: Path, cause: str) -> InputError:
    """Returns the error for a file that cannot be what it says it is."""
    return InputError(
        f"{path} is truncated or damaged ({cause}). Delete {path.resolve()}, and download or copy "
        "it again."
    )


def _release(mapping: mmap.mmap, offset: int, size: int) -> None:
    """Drops the pages of a range, unless another view of it has written to them."""
    release(torch.from_numpy(np.frombuffer(mapping, np.uint8, size, offset)))
