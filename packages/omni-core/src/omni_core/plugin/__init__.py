"""What a backend's entry point needs. Standard library only. The names below are public."""

from omni_core.plugin.errors import InputError, OmniError
from omni_core.plugin.host import Host
from omni_core.plugin.record import Backend, Default, Finding

__all__ = ["Backend", "Default", "Finding", "Host", "InputError", "OmniError"]
