"""Holds the public names that the entry point of a backend or a model family needs.

This package imports only the standard library, so that discovery is quick.
"""

from omni_core.plugin.errors import InputError, OmniError
from omni_core.plugin.family import Family, ModelFiles, Recipe, model_config
from omni_core.plugin.host import Host
from omni_core.plugin.record import Backend, Default, Finding

__all__ = [
    "Backend",
    "Default",
    "Family",
    "Finding",
    "Host",
    "InputError",
    "ModelFiles",
    "OmniError",
    "Recipe",
    "model_config",
]
