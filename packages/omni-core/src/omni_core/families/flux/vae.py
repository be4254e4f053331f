"""FLUX.2's VAE, which has the networks of `AutoencoderKL`. FLUX.1 uses that class itself."""

from omni_core.vae.adapters import ImageAdapter

VAE_ADAPTERS = {"AutoencoderKLFlux2": ImageAdapter}
