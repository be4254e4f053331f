"""Finds, downloads, checks and loads models. Every stage and family goes through this package.

`find.open_model` gives a model's files as a `Repository`. `weights` chooses among its weight files,
and `pretrained` loads them. `pipeline`, `text` and `whisper` put those steps together.
"""
