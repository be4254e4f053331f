from enum import Enum
from typing import Any, TypeAlias

Capsule: TypeAlias = Any  # from torch.utils.dlpack.to_dlpack

INSTRUCTION_SETS: tuple[str, ...]
INTEGER_INSTRUCTION_SETS: tuple[str, ...]
ATTENDS_BFLOAT16: bool
IS_INTEL: bool
MAX_CHANNELS: int
MAX_GEMM_INPUTS: int
MAX_HEAD_DIM: int
MAX_LINEAR_INPUTS: int
PANEL_OUTPUTS: int
SCRATCH_CAP_BYTES: int

class Norm(Enum):
    none = 0
    group = 1
    rms = 2

class WeightType(Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    Q8_0 = 3
    Q4_0 = 4
    Q4_1 = 5
    Q5_0 = 6
    Q5_1 = 7
    Q4_K = 8
    Q5_K = 9
    Q6_K = 10

class Nonlinearity(Enum):
    none = 0
    gelu = 1
    gelu_tanh = 2
    silu = 3
    swiglu = 4

# Its memory, its type, whether it is interleaved, its outputs and its inputs.
Matrix: TypeAlias = tuple[Capsule, WeightType, bool, int, int]

def panel_bytes(weight_type: WeightType, inputs: int, /) -> int: ...
def interleave(threads: int, output: Capsule, stored: Matrix, /) -> None: ...
def dequantize(threads: int, output: Capsule, weight: Matrix, rows: Capsule, /) -> None: ...
def read_memory(isa: str, threads: int, memory: Capsule, /) -> None: ...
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
    bfloat16_pairs: bool = ...,
) -> None: ...
def attend_blocks(
    isa: str,
    threads: int,
    output: Capsule,
    query: Capsule,
    key: Capsule,
    value: Capsule,
    block_lengths: Capsule,
    global_blocks: int,
    chosen: Capsule | None,
    scale: float = ...,
    bfloat16_pairs: bool = ...,
) -> None: ...

class Tape:
    def replay(self, threads: int) -> None: ...

def linear(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def gemm(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def normalize_input(isa: str, threads: int, /, *arguments: Any) -> None: ...
def quantize_input(isa: str, threads: int, /, *arguments: Any) -> None: ...
def finish_sums(isa: str, threads: int, /, *arguments: Any) -> None: ...
def rms_norm(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def swiglu(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def rope(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def attend_paged(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
def attend_paged_float16(isa: str, threads: int, tape: Tape | None, /, *arguments: Any) -> None: ...
