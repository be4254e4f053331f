"""Defines the connector contract, which says how chunks cross one edge of a pipeline."""

from abc import ABC, abstractmethod

from omni_core.api.stage import Chunk


class Connector(ABC):
    """A Connector carries chunks from one stage to the next, in return for small tickets.

    An `omni.connectors` entry point is called with the deploy file's `extra`, once at each end of
    an edge, and returns one. Its methods are called from several threads.
    """

    @abstractmethod
    def put(self, chunk: Chunk) -> object:
        """Stores the chunk, and returns a small ticket that can be pickled."""

    @abstractmethod
    def get(self, ticket: object) -> Chunk:
        """Returns a stored chunk. It is called once a ticket, or never after a cancellation."""

    @abstractmethod
    def close(self) -> None:
        """Releases whatever is still stored."""
