"""The diffusion stage, which runs any diffusers pipeline."""
