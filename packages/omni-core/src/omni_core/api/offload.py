"""The offload contract: an `OffloadStrategy` decides where a model's weights live.

A backend offers strategies by name, from `Platform.offload_strategies()`. Only `install` is
required:

    class OnDevice(OffloadStrategy):
        def install(self, components, platform):
            for component in components.values():
                component.to(platform.device())
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from omni_core.api.platform import Platform
from omni_core.plugin import InputError


@dataclass(frozen=True, kw_only=True)
class OffloadOptions:
    """OffloadOptions hold what the user, or the memory planner, asks of a strategy.

    A strategy may ignore each option that it does not list in its `abilities`, since a request
    that needs such an option is refused before it reaches the strategy.
    """

    name: str = "custom"
    """The name by which the strategy was chosen."""
    components: Collection[str] | None = None
    """The names of the components to offload. The others stay on the device. None leaves the
    choice to the strategy."""
    resident_layers: int = 0
    """How many of each denoiser's first blocks stay on the device."""
    pin_memory: bool = True
    """Whether weights may wait in pinned host memory."""
    step_cache: bool = False
    """Whether a step cache is in use."""
    allgather: Collection[str] = ()
    """The names of the components of which each rank keeps only a share on the host."""
    allgather_ranks: int = 1
    """How many ranks share them."""
    rank_group: Any = None
    """Those ranks, with `rank`, `size` and `all_gather(whole, share, async_op)`. It is None while
    memory is planned."""
    materialize: Callable[[Tensor], None] = lambda parameter: None
    """Gives one parameter its real values, where it is. See the ability "deferred_weights"."""


@dataclass(frozen=True, kw_only=True)
class ComponentSize:
    """A ComponentSize tells a strategy how large one component is, before its weights load."""

    name: str
    role: str | None
    """"dit" for a denoiser (a UNet too), "text_encoder", "vae", or None for anything else."""
    block_bytes: Sequence[int]
    """The size of each of the repeated blocks that this rank runs, in order."""
    other_bytes: int
    """The size of its buffers, and of its weights outside those blocks."""
    is_copied: bool = True
    """False if a CPU can compute with its weights where the checkpoint's file maps them."""

    @property
    def total_bytes(self) -> int:
        """The size of the whole component."""
        return self.other_bytes + sum(self.block_bytes)


class OffloadEstimate(NamedTuple):
    """An OffloadEstimate says how much device memory one component's weights will take."""

    resident_bytes: int
    """What stays on the device all the time."""
    running_bytes: int
    """What is added, at most, while the component runs."""


class OffloadStrategy(ABC):
    """An OffloadStrategy moves a loaded model's weights between the host and the device.

    The core makes one by calling its class without arguments, and sets its `options` before it
    calls any method. It also makes some only to ask for `refusal` and `estimate`, so a constructor
    should be cheap, and must not need the device.
    """

    options: OffloadOptions = OffloadOptions()

    abilities: Collection[str] = frozenset()
    """What it works with. A request that needs something unlisted is refused, by name.

    - "lora": it has `uninstall` or `changing_weights`, and moves a weight by setting its `.data`,
      without replacing the `Parameter` or writing to it in place.
    - "step_cache": any block may be skipped, and the first block's weights can be read at any time.
    - "ranks": it may run in each of several ranks that serve one request together.
    - "pipeline_parallel": it also leaves alone the blocks of other ranks, which hold NaN.
    - "components", "resident_layers", "pin_memory", "allgather": it honours that option.
    - "deferred_weights": it takes parameters whose cast or LoRA is still to be applied, and calls
      `options.materialize` on each before it is read or moved. Until then only the shape and dtype
      are right. Otherwise the core materializes them all before `install`, so the host must have
      room for the whole cast model.
    """

    @abstractmethod
    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        """Makes all the components runnable on the platform, or raises before it moves any.

        Their weights may be on the host or on the device. Afterwards the core tells the pipeline
        to put its inputs on `platform.device()`, wherever the weights are.
        """

    def uninstall(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        """Removes its hooks from these components, and leaves their values in their parameters.

        The parameters may be on either side. `install` may be called again afterwards. A strategy
        without this method stays for as long as the model is loaded.
        """
        raise InputError(
            f"The offload strategy {self.options.name!r} cannot be removed, since it has no "
            "`uninstall`. Load the model again."
        )

    def refusal(self, components: Mapping[str, nn.Module], platform: Platform) -> str | None:
        """Returns why it cannot offload this model, or None if it can.

        The components may be on the meta device, and the platform's device may be absent.
        """
        return None

    def estimate(self, component: ComponentSize, platform: Platform) -> OffloadEstimate | None:
        """Returns the device memory that a component's weights will take, or None if unknown.

        `offload: auto` considers only the strategies that know. It must not need the device.
        """
        return None

    def start_request(self) -> None:  # noqa: B027
        """Prepares for a request. A stage calls it on every rank, before the model runs."""

    @contextmanager
    def changing_weights(
        self, components: Mapping[str, nn.Module], platform: Platform
    ) -> Iterator[None]:
        """Lets the core give parameters new values, as it does to switch LoRAs.

        By default the strategy is uninstalled meanwhile.
        """
        self.uninstall(components, platform)
        try:
            yield
        finally:
            self.install(components, platform)

    def describe(self, component: nn.Module) -> str | None:
        """Returns what `explain` says about a component, or None if it is not offloaded."""
        return f"{self.options.name} offload"
