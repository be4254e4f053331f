"""Says which step caches are safe where ranks must run the same blocks."""

from omni_core.api import InputError
from omni_core.config.settings import Settings

CACHES_BY_STEP = ("mag_cache", "pyramid_attention_broadcast", "taylorseer_cache")
"""These decide what to skip by the step alone. The others compare the tokens with a threshold."""


def refuse_caches_that_read_tokens(settings: Settings, key: str) -> None:
    """Refuses a cache that one rank's rounding could make skip a block which the others run."""
    if settings.cache is not None and settings.cache.backend not in CACHES_BY_STEP:
        raise InputError(
            f"{settings.cache.backend} cannot be used with {key}, because ranks might skip "
            f"different blocks. Choose from {', '.join(CACHES_BY_STEP)}, or leave the cache out."
        )
