"""The offload contract: who decides where a model's weights live."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import nn

from omni_core.api.platform import Platform


class OffloadStrategy(ABC):
    """The one owner of a loaded model's placement."""

    @abstractmethod
    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        """Makes the components runnable on the platform, or raises before it moves any."""
