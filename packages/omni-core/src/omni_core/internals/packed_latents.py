"""Reads a private sign of how a diffusers pipeline lays out its latents."""


def packs_latents(pipeline_class: type | None) -> bool:
    """Returns whether the pipeline itself packs each 2x2 of latents into one token."""
    return hasattr(pipeline_class, "_pack_latents")
