"""Names the models of `omni serve A B C`. It needs no torch, so a mistake is refused at once."""

from collections import Counter
from collections.abc import Sequence

from omni_core.config.server import ServerSettings
from omni_core.plugin.errors import InputError


def served_names(models: Sequence[str], settings: ServerSettings) -> Sequence[str]:
    """Returns the name of each of several models: its --served-model-name, or else as typed."""
    names = settings.served_model_name or models
    if len(names) != len(models):
        raise InputError(
            f"There are {len(models)} models, and --served-model-name names {len(names)}. Give it "
            "once for each model, in their order, or not at all."
        )
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{count} models would be called {name!r}. Leave out the repeats, or give each "
                "model a --served-model-name of its own."
            )
    return names
