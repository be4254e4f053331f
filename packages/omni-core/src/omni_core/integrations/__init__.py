"""How the operators meet stock diffusers and transformers classes."""
