"""Turns the offload setting into one of the platform's strategies, or says why it cannot."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import nn

from omni_core.api import InputError, OffloadStrategy, OmniError, Platform
from omni_core.api.offload import OffloadOptions
from omni_core.config.offload import RESERVED_MODES, ROLES, Offload
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.config.sources import ARGUMENT
from omni_core.internals.torch_modules import unwrapped
from omni_core.mesh.rank_group import RankGroup
from omni_core.plugin.errors import summarize, unknown
from omni_core.weights.offload import on_demand
from omni_core.weights.offload.grouped import GroupedOffload
from omni_core.weights.offload.structure import allows, declared_strategies, role_of
from omni_core.weights.offload.weight import materialize

IMAGE_ENCODER = "image_encoder"
ABILITIES = {
    "lora": "LoRA",
    "step_cache": "a step cache",
    "ranks": "several ranks",
    "pipeline_parallel": "pipeline parallelism",
    "components": "a choice of `components`",
    "resident_layers": "`resident_layers`",
    "pin_memory": "`pin_memory: false`",
    "allgather": "all-gather transfer",
    "deferred_weights": "deferred weights",
}
"""What a strategy may list in its `abilities`, and how messages speak of each."""


def check_name(settings: Settings, platform: Platform) -> None:
    """Refuses an offload strategy that the platform does not have. It needs no model or device."""
    offload = settings.offload
    if offload.mode in RESERVED_MODES or offload.instance is not None:
        return
    names = platform.offload_strategies()
    if offload.mode not in names:
        error = unknown("offload", offload.mode, (*RESERVED_MODES, *names))
        raise settings.sources.get("offload", ARGUMENT).refusal(error)


def offload_for_instance(strategy: OffloadStrategy, platform: Platform) -> Offload:
    """Returns the setting that stands for a strategy object, under the platform's name for it."""
    names = {cls: name for name, cls in platform.offload_strategies().items()}
    name = names.get(type(strategy), type(strategy).__name__)
    return Offload(mode=name, components=ROLES, instance=strategy)


def options_for(
    offload: Offload,
    components: Mapping[str, nn.Module],
    *,
    step_cache: bool,
    allgather_ranks: int = 1,
    rank_group: RankGroup | None = None,
) -> OffloadOptions:
    """Returns the setting as a strategy reads it, with components' names in place of roles."""
    roles = {name: role_of(name, component) for name, component in components.items()}
    offloaded = [name for name in roles if roles[name] in offload.components]
    # A ControlNet and the denoiser take turns at every step, so only their blocks can be swapped.
    if offload.mode == "layer" and "dit" in offload.components and "controlnet" in roles:
        offloaded.append("controlnet")
    if "text_encoder" in offload.components and IMAGE_ENCODER in roles:  # It too runs only once.
        offloaded.append(IMAGE_ENCODER)
    return OffloadOptions(
        name=offload.mode,
        components=tuple(offloaded),
        resident_layers=offload.resident_layers,
        pin_memory=offload.pin_memory,
        step_cache=step_cache,
        allgather=tuple(name for name in roles if roles[name] in offload.allgather),
        allgather_ranks=allgather_ranks,
        rank_group=rank_group,
        materialize=materialize,
    )


def make_strategy(offload: Offload, platform: Platform, options: OffloadOptions) -> OffloadStrategy:
    """Returns the strategy that the setting names or holds, with its options set."""
    strategy = offload.instance
    if strategy is None:
        classes = platform.offload_strategies()
        if offload.mode not in classes:
            raise unknown("offload", offload.mode, (*RESERVED_MODES, *classes))
        try:
            strategy = classes[offload.mode]()
        except Exception as error:
            raise OmniError(
                f"The offload strategy {offload.mode!r} cannot be made ({summarize(error)}). Its "
                "backend must give a class that needs no arguments."
            ) from error
    if not isinstance(strategy, OffloadStrategy):
        raise OmniError(
            f"The offload strategy {offload.mode!r} is not an omni_core.api.OffloadStrategy. "
            "Report this to its backend's makers."
        )
    strategy.options = options
    return strategy


def is_removable(strategy: OffloadStrategy) -> bool:
    """Returns whether the strategy has an `uninstall` other than the default, which refuses."""
    return type(strategy).uninstall is not OffloadStrategy.uninstall


@dataclass(frozen=True, kw_only=True)
class OffloadContext:
    """An OffloadContext says which offloads can work for one model, which need not be loaded."""

    components: Mapping[str, nn.Module]
    platform: Platform
    declared: Collection[str]
    """The strategies that the pipeline says it supports."""
    lora: bool = False
    """Whether a LoRA is in use."""
    step_cache: bool = False
    parallel: Parallel = field(default_factory=Parallel)

    def strategy(self, offload: Offload) -> OffloadStrategy:
        """Returns a strategy to ask for its refusal and its estimates."""
        options = options_for(
            offload,
            self.components,
            step_cache=self.step_cache,
            allgather_ranks=self.parallel.weight_shares,
        )
        return make_strategy(offload, self.platform, options)

    def check(self, offload: Offload) -> None:
        """Refuses an offload that cannot work here, and lists those that can."""
        if reason := self.obstacle(offload):
            raise self._refusal(offload, reason)

    def check_abilities(self, offload: Offload, strategy: OffloadStrategy) -> None:
        """Refuses a LoRA or a step cache that the strategy already installed does not support."""
        if reason := self._missing_ability(offload, strategy):
            raise self._refusal(offload, reason)

    def obstacle(self, offload: Offload) -> str | None:
        """Returns why an offload cannot work here, or None if it can."""
        if offload.mode in RESERVED_MODES:
            return None
        if self.parallel.hsdp_shards > 1 and (
            offload.mode != "layer" or "dit" in offload.components
        ):
            return (
                "`use_hsdp` keeps the denoiser's shards on the devices, and goes only with layer "
                "offload whose `components` are [text_encoder]"
            )
        strategy = self.strategy(offload)
        if not allows(self.declared, offload.strategy):
            return "this model declares that it does not support it"
        if reason := self._missing_ability(offload, strategy):
            return reason
        has_on_demand = bool(on_demand.parameters_of(*self.components.values()))
        if has_on_demand and not isinstance(strategy, GroupedOffload):
            return "it would move the weights that this model is set to keep on the host"
        names = strategy.options.components or ()
        if not names and "components" in strategy.abilities:
            return f"this model has no {' or '.join(offload.components)} that can be offloaded"
        for name in names:
            if not allows(declared_strategies(unwrapped(self.components[name])), offload.strategy):
                return f"{name} declares that it does not support it"
        return strategy.refusal(self.components, self.platform)

    def _refusal(self, offload: Offload, reason: str) -> InputError:
        usable = list(RESERVED_MODES)
        for name in self.platform.offload_strategies():
            if self.obstacle(Offload(mode=name, components=offload.components)) is None:
                usable.append(name)
        is_omnis = offload.mode in ("module", "layer")
        title = offload.strategy.capitalize() if is_omnis else repr(offload.mode)
        return InputError(
            f"{title} offload is refused: {reason}. Choose from: {', '.join(usable)}."
        )

    def _missing_ability(self, offload: Offload, strategy: OffloadStrategy) -> str | None:
        is_needed = {
            "lora": self.lora,
            "step_cache": self.step_cache,
            "ranks": self.parallel.size > 1,
            "pipeline_parallel": self.parallel.pipeline > 1,
            "components": not set(ROLES) <= set(offload.components),
            "resident_layers": offload.resident_layers > 0,
            "pin_memory": not offload.pin_memory,
            "allgather": bool(offload.allgather),
        }
        for ability, needed in is_needed.items():
            if needed and ability not in strategy.abilities:
                return f"it does not support {ABILITIES[ability]}"
        return None
