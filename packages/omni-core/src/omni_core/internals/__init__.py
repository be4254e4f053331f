"""Every use of another library's private names, and every search of a library's source text.

When a release of torch, diffusers, transformers, vLLM or Ray breaks omni, look here first.
"""
