"""Device functions that read a tile of a quantized matrix as float32, whatever its format.

A tile is [rows, runs, 32], where a run is 32 neighbouring inputs. FP8 is decoded from its bits, so
it is exact on GPUs that have no FP8, or another kind of it.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(32)


@triton.jit
def load_weights(
    stored: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Returns DEPTH inputs of some rows, from `start` on. Inputs past the end are arbitrary.

    `stored` points to bytes. For FP8, each GROUP inputs share one of the `scales`.
    """
    row = row.to(tl.int64)[:, None, None]
    run = tl.minimum(tl.arange(0, DEPTH // RUN) + start // RUN, INPUTS // RUN - 1)[None, :, None]
    lane = tl.arange(0, RUN)[None, None, :]
    if FORMAT == "q8_0":
        block = stored + (row * (INPUTS // RUN) + run) * 34
        values = _float16(block) * tl.load(block + 2 + lane).to(tl.int8, bitcast=True)
    elif FORMAT == "q4_0":
        block = stored + (row * (INPUTS // RUN) + run) * 18
        values = _float16(block) * (_field(block + 2 + lane % 16, lane // 16, 4) - 8)
    elif FORMAT == "q4_k":
        block = stored + (row * (INPUTS // 256) + run // 8) * 144
        codes = _field(block + 16 + run % 8 // 2 * RUN + lane, run % 2, 4)
        values = _scale_run(block, run % 8, codes)
    elif FORMAT == "q5_k":
        block = stored + (row * (INPUTS // 256) + run // 8) * 176
        codes = _field(block + 48 + run % 8 // 2 * RUN + lane, run % 2, 4)
        codes |= _field(block + 16 + lane, run % 8, 1) << 4
        values = _scale_run(block, run % 8, codes)
    elif FORMAT == "q6_k":
        block = stored + (row * (INPUTS // 256) + run // 8) * 210
        half = run % 8 // 4
        codes = _field(block + half * 64 + run % 2 * RUN + lane, run % 4 // 2, 4)
        codes |= _field(block + 128 + half * RUN + lane, run % 4, 2) << 4
        scale = tl.load(block + 192 + run % 8 * 2 + lane // 16).to(tl.int8, bitcast=True)
        values = _float16(block + 208) * scale * (codes - 32)
    else:
        column = run * RUN + lane
        group = (run * RUN if GROUP % RUN.value == 0 else column) // GROUP  # One load for a run.
        scale = tl.load(scales + row * ((INPUTS + GROUP - 1) // GROUP) + group)
        values = _fp8(tl.load(stored + row * INPUTS + column)) * scale
    return tl.reshape(values, [values.shape[0], DEPTH])


@triton.jit
def _float16(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _field(address: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Returns one of the fields of so many bits that a byte holds, counted from its lowest."""
    return (tl.load(address).to(tl.int32) >> (index * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _scale_run(block: tl.tensor, run: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Applies the 6-bit scale and minimum of one of the eight runs in a Q4_K or Q5_K block."""
    scale_byte = tl.load(block + 4 + run % 4).to(tl.int32)
    minimum_byte = tl.load(block + 8 + run % 4).to(tl.int32)
    shared = tl.load(block + 12 + run % 4).to(tl.int32)
    scale = tl.where(run < 4, scale_byte & 63, (shared & 15) | (scale_byte >> 6 << 4))
    minimum = tl.where(run < 4, minimum_byte & 63, (shared >> 4) | (minimum_byte >> 6 << 4))
    return _float16(block) * scale * codes - _float16(block + 2) * minimum


@triton.jit
def _fp8(byte: tl.tensor) -> tl.tensor:
    """Decodes E4M3. Moved to float16's places, its bits mean 1/256 of its value, but for NaN."""
    bits = byte.to(tl.int32)
    moved = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    value = moved.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), value)
