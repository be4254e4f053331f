"""Which AMD GPUs each kind of kernel is right on."""

INSTINCT = {"gfx90a", "gfx942", "gfx950"}
RADEON = {"gfx1100", "gfx1101", "gfx1200", "gfx1201"}
WITH_FUSED_ATTENTION = INSTINCT | RADEON
"""Every other GPU gets the math kernel."""

WITH_FP8 = {"gfx950"}
"""gfx942's FP8 is the FNUZ kind, in which a checkpoint's bytes would mean other numbers."""

MAX_RADEON_HEAD_DIM = 256
"""On gfx1100, fused SDPA silently corrupts a single head of 384, as some video VAEs have."""
