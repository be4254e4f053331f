"""Chooses the build of the integer kernels that goes with an instruction set."""

from omni_cpu import _native

_WITH_DOT_PRODUCT = {"avx512": "avx512_vnni", "portable": "dotprod"}


def integer_instruction_set(isa: str) -> str:
    """Returns `isa` with its dot product of bytes, if this processor has that, and else `isa`."""
    extended = _WITH_DOT_PRODUCT.get(isa, isa)
    return extended if extended in _native.INTEGER_INSTRUCTION_SETS else isa
