"""Which NVIDIA GPUs have which abilities."""

AMPERE_AND_LATER = {f"sm_{n}" for n in (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)}
WITH_FP8 = AMPERE_AND_LATER - {"sm_80", "sm_86", "sm_87"}
LARGE_SHARED_MEMORY = {f"sm_{n}" for n in (80, 87, 90, 100, 103)}  # The others have 99 KiB.


def has_bfloat16(architecture: str) -> bool:
    """Returns whether a GPU is Ampere or later. Earlier ones only emulate bfloat16."""
    return int(architecture.removeprefix("sm_")) >= 80
