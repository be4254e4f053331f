"""The connector contract: how chunks cross one edge of a pipeline."""

from abc import ABC, abstractmethod

from omni_core.api.stage import Chunk


class Connector(ABC):
    """An `omni.connectors` entry point is called with the deploy file's `extra`, once at each end
    of an edge, and returns one. Its methods are called from several threads."""

    @abstractmethod
    def put(self, chunk: Chunk) -> object:
        """Stores the chunk, and returns a small ticket that can be pickled."""

    @abstractmethod
    def get(self, ticket: object) -> Chunk:
        """Called once for a ticket, or never if its request is cancelled."""

    @abstractmethod
    def close(self) -> None:
        """Releases whatever is still stored."""
