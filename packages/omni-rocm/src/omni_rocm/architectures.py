"""Which AMD GPUs each kind of kernel is right on."""

INSTINCT = {"gfx90a", "gfx942", "gfx950"}
RADEON = {f"gfx{n}" for n in (1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153, 1200, 1201)}
"""RDNA 3 and later, which have matrix instructions. Some are integrated graphics."""
WITH_FUSED_ATTENTION = INSTINCT | RADEON
"""Every other GPU gets the math kernel."""

WITH_FP8 = {"gfx950"}
"""gfx942's FP8 is the FNUZ kind, in which a checkpoint's bytes would mean other numbers."""

MAX_RADEON_HEAD_DIM = 256
"""On gfx1100, fused SDPA silently corrupts a single head of 384, as some video VAEs have."""


def has_bfloat16(architecture: str) -> bool:
    """Returns whether a GPU computes in bfloat16. Vega, RDNA 2 and earlier ones only emulate it."""
    if architecture in ("gfx908", "gfx90a"):  # The first two Instincts share Vega's prefix.
        return True
    return not architecture.startswith(("gfx8", "gfx90", "gfx10"))
