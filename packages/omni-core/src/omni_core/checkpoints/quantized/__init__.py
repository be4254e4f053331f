"""Loads models whose files hold quantized weights: GGUF, and FP8, NVFP4 or int8 in safetensors.

A reader describes a file's tensors as `StoredTensor`s, without reading their values. `fill` checks
them against a stock model that has no weights, and then gives it layers over the file's bytes.
"""
