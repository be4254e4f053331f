"""Stays only until runtime/pipeline.py has moved to `StageConfig.is_core_default`."""

from omni_core.config.sources import CORE

__all__ = ["CORE"]
