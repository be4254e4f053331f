"""What a stage expects to take of a device's memory, so that stages can share one."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """A MemoryEstimate is what one replica of a stage takes on each of its devices.

    Only `weight_bytes` is required. Each stage of a device first gets what it needs. What is left
    is divided equally, first up to each one's `preferred_bytes`, and then up to its `useful_bytes`.
    """

    weight_bytes: int
    """The weights that are on the device at once, with as much offloaded as the stage allows."""
    working_bytes: int = 0
    """What it takes besides while it works, such as activations and captured graphs."""
    cache_bytes: int = 0
    """The smallest KV cache with which it can work."""
    preferred_bytes: int = 0
    """The whole of what it takes to serve one request at full speed, if that is more."""
    useful_bytes: float = 0
    """The whole of what it could put to use, if that is more still. It may be infinite."""
    on_host: bool = False
    """Whether it computes on the host, whatever its platform."""
    note: str | None = None
    """What the estimate leaves out or assumes, for `omni plan` to show."""
    remedy: str | None = None
    """How the stage could take less, as a phrase such as "lower `max_num_seqs`"."""

    @property
    def needed_bytes(self) -> int:
        """The least with which it can work."""
        return self.weight_bytes + self.working_bytes + self.cache_bytes
