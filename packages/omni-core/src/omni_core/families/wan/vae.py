"""Wan: vae."""

VAE_ADAPTERS: dict[str, object] = {}
