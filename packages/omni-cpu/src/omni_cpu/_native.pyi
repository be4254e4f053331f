from enum import Enum
from typing import Any

from numpy.typing import NDArray

INSTRUCTION_SETS: tuple[str, ...]
THREADED: bool
MAX_CHANNELS: int
MAX_HEAD_DIM: int
SCRATCH_CAP_BYTES: int

class Norm(Enum):
    none = 0
    group = 1
    rms = 2

def scratch_bytes() -> int: ...
def convolve(
    isa: str,
    threads: int,
    output: NDArray[Any],
    input: NDArray[Any],
    weight: NDArray[Any],
    stride: int = ...,
    pad_top: int = ...,
    pad_left: int = ...,
    upsample: bool = ...,
    norm: Norm = ...,
    groups: int = ...,
    epsilon: float = ...,
    norm_weight: NDArray[Any] | None = ...,
    norm_bias: NDArray[Any] | None = ...,
    silu: bool = ...,
    history: NDArray[Any] | None = ...,
    bias: NDArray[Any] | None = ...,
    sample_bias: NDArray[Any] | None = ...,
    residual: NDArray[Any] | None = ...,
    output_scale: float = ...,
) -> None: ...
def attend(
    isa: str,
    threads: int,
    output: NDArray[Any],
    query: NDArray[Any],
    key: NDArray[Any],
    value: NDArray[Any],
    start: NDArray[Any] | None = ...,
    stop: NDArray[Any] | None = ...,
    scale: float = ...,
) -> None: ...
