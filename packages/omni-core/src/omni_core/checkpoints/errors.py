"""Names the ways in which getting a model's files can fail, which callers must tell apart."""

from omni_core.plugin.errors import InputError, OmniError

PICKLE_REMEDY = (
    "Pickled weights can run code when they are loaded. If you trust them, pass --allow-pickle "
    "(allow_pickle=True)."
)
CODE_REMEDY = "If you trust it, pass --trust-remote-code (trust_remote_code=True)."


class MissingFileError(InputError):
    """The model lacks a file that it needs."""


class HubError(OmniError):
    """The hub could not be asked, or a download failed. That says nothing about the model."""


class NoAccessError(InputError):
    """The hub answered that the model or revision does not exist, or is closed to this user."""
