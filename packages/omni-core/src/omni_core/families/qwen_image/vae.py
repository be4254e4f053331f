"""Qwen-Image: vae."""

VAE_ADAPTERS: dict[str, object] = {}
