from enum import Enum
from typing import Any, TypeAlias

Capsule: TypeAlias = Any  # from torch.utils.dlpack.to_dlpack

INSTRUCTION_SETS: tuple[str, ...]
INTEGER_INSTRUCTION_SETS: tuple[str, ...]
THREADED: bool
MAX_CHANNELS: int
MAX_GEMM_INPUTS: int
MAX_HEAD_DIM: int
MAX_LINEAR_INPUTS: int
SCRATCH_CAP_BYTES: int

class Norm(Enum):
    none = 0
    group = 1
    rms = 2

def scratch_bytes() -> int: ...
def convolve(
    isa: str,
    threads: int,
    output: Capsule,
    input: Capsule,
    weight: Capsule,
    stride: int = ...,
    pad_top: int = ...,
    pad_left: int = ...,
    upsample: bool = ...,
    norm: Norm = ...,
    groups: int = ...,
    epsilon: float = ...,
    norm_weight: Capsule | None = ...,
    norm_bias: Capsule | None = ...,
    silu: bool = ...,
    history: Capsule | None = ...,
    bias: Capsule | None = ...,
    sample_bias: Capsule | None = ...,
    residual: Capsule | None = ...,
    output_scale: float = ...,
) -> None: ...
def attend(
    isa: str,
    threads: int,
    output: Capsule,
    query: Capsule,
    key: Capsule,
    value: Capsule,
    start: Capsule | None = ...,
    stop: Capsule | None = ...,
    scale: float = ...,
) -> None: ...

class Tape:
    def replay(self) -> None: ...

def linear(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def gemm(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def quantize_input(isa: str, threads: int, /, *arguments: Any) -> None: ...
def finish_sums(isa: str, threads: int, /, *arguments: Any) -> None: ...
def rms_norm(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def swiglu(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def rope(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def attend_paged(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
