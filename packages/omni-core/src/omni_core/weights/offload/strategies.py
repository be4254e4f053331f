"""Installs an offload strategy on a model, remembers it there, and replaces it by another."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NoReturn

from torch import nn

from omni_core.api import InputError, OffloadStrategy, OmniError, Platform
from omni_core.api.offload import OffloadOptions
from omni_core.config.offload import Offload
from omni_core.internals.offload import diffusers_moves_weights, placement_hook, set_placement_hook
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.internals.torch_modules import unwrapped
from omni_core.plugin.errors import summarize
from omni_core.weights.offload import on_demand
from omni_core.weights.offload.choice import is_removable, make_strategy
from omni_core.weights.offload.hook import DeviceHook
from omni_core.weights.offload.resident import Resident
from omni_core.weights.offload.weight import materialize

Components = Mapping[str, nn.Module]
HookLifter = Callable[[], AbstractContextManager[object]]
"""Gives a context inside which the hooks that belong outside offload's are taken off."""

_ATTRIBUTE = "_omni_offload"


@dataclass(eq=False)
class InstalledOffload:
    """An InstalledOffload is the record, kept on each component, of the strategy that places it."""

    offload: Offload
    options: OffloadOptions
    """What the strategy was installed with. A later check may set others on the same object."""
    strategy: OffloadStrategy
    platform: Platform
    components: dict[str, nn.Module]
    without_outer_hooks: HookLifter
    uses_library_hooks: bool = False
    """Whether the strategy is itself built on accelerate's or diffusers' hooks."""

    def __getstate__(self) -> NoReturn:
        raise InputError("An offloaded model cannot be copied or pickled. Copy it before offload.")


def installed_on(component: nn.Module) -> InstalledOffload | None:
    """Returns the record of a component's strategy, or None if it has none."""
    record: InstalledOffload | None = vars(unwrapped(component)).get(_ATTRIBUTE)
    return record


def installed_offloads(components: Components) -> list[InstalledOffload]:
    """Returns each strategy's record once. There are several if pipelines share components."""
    records = dict.fromkeys(installed_on(component) for component in components.values())
    return [record for record in records if record is not None]


def strategy_of(component: nn.Module) -> OffloadStrategy | None:
    """Returns the strategy that places a component, or None if it has none."""
    record = installed_on(component)
    return record.strategy if record else None


def start_request(components: Components) -> None:
    """Tells the components' strategy that a request is about to run."""
    for record in installed_offloads(components):
        record.strategy.start_request()


def describe(component: nn.Module) -> str | None:
    """Returns what `explain` says about a component's offload, which always names the strategy."""
    record = installed_on(component)
    if record is None:
        return None
    text = record.strategy.describe(component)
    title = f"{record.offload.mode} offload"
    if text is None or text.startswith(title):
        return text
    return f"{title}, {text}"


@contextmanager
def changing_weights(components: Components) -> Iterator[None]:
    """Lets LoRAs be fused into offloaded weights or taken out, if their strategy supports that."""
    with ExitStack() as stack:
        for record in installed_offloads(components):
            if "lora" not in record.strategy.abilities:
                raise InputError(
                    f"The offload strategy {record.offload.mode!r} does not support LoRA. Leave "
                    "the LoRA out, or choose another `offload`."
                )
            # The default uninstalls and installs again, which would reorder the hooks.
            is_reinstalled = (
                type(record.strategy).changing_weights is OffloadStrategy.changing_weights
            )
            if is_reinstalled:
                stack.enter_context(record.without_outer_hooks())
            stack.enter_context(
                record.strategy.changing_weights(record.components, record.platform)
            )
        yield


def check_owner(components: Components, remedy: str = "use `offload` instead") -> None:
    """Refuses a model whose weights another library already moves or casts."""
    for name, component in components.items():
        record = installed_on(component)
        if record is not None and record.uses_library_hooks:
            continue
        if _has_library_hooks(component):
            raise InputError(
                f"Another library's hooks already move or cast the weights of {name}. Load "
                f"the model without them, and {remedy}."
            )


def _has_library_hooks(component: nn.Module) -> bool:
    """Returns whether accelerate's or diffusers' hooks move or cast any of its weights."""
    return any(
        diffusers_moves_weights(module) or not isinstance(placement_hook(module), DeviceHook | None)
        for module in component.modules()
    )


def install(
    components: Components,
    offload: Offload,
    options: OffloadOptions,
    platform: Platform,
    without_outer_hooks: HookLifter = nullcontext,
) -> None:
    """Places the weights as `offload` says, in place of any earlier strategy.

    If the new strategy fails, as for want of room, the earlier one is put back.
    """
    if _is_permanently_installed(components, offload, options):
        return
    on_demand.install(components, platform)
    record = None
    if offload.mode != "none":
        strategy = make_strategy(offload, platform, options)
        record = InstalledOffload(
            offload, options, strategy, platform, dict(components), without_outer_hooks
        )
    with without_outer_hooks():
        removed = _uninstall(components)
        try:
            if record is None:
                Resident().install(components, platform)
            else:
                _install(record)
        except Exception:
            for earlier, its_components in removed.items():
                if not earlier.components:  # Otherwise it still serves another pipeline.
                    earlier.components = its_components
                    _install(earlier)
            raise


@contextmanager
def lifted(components: Components) -> Iterator[None]:
    """Takes the components from their strategies for a while, so that layers can be replaced."""
    with ExitStack() as stack:
        for record in installed_offloads(components):
            stack.enter_context(record.without_outer_hooks())
        removed = _uninstall(components)
        try:
            yield
        finally:
            for record, its_components in removed.items():
                record.components = its_components
                _install(record)


def _uninstall(components: Components) -> dict[InstalledOffload, dict[str, nn.Module]]:
    """Takes the components away from their strategies, and returns which each one had."""
    models = {unwrapped(component) for component in components.values()}
    removed = {}
    for record in installed_offloads(components):
        leaving = {
            name: component
            for name, component in record.components.items()
            if unwrapped(component) in models
        }
        record.strategy.uninstall(leaving, record.platform)
        removed[record] = leaving
        for name, component in leaving.items():
            model = unwrapped(component)
            del record.components[name]
            vars(model).pop(_ATTRIBUTE, None)
            if type(placement_hook(model)) is DeviceHook:
                set_placement_hook(model, None)
    return removed


def _is_permanently_installed(
    components: Components, offload: Offload, options: OffloadOptions
) -> bool:
    """Returns whether exactly this offload is already installed, and cannot be removed."""
    records = {installed_on(component) for component in components.values()}
    record = records.pop() if len(records) == 1 else None
    if record is None or is_removable(record.strategy):
        return False
    is_same_object = offload.instance is None or offload.instance is record.strategy
    return is_same_object and record.options == options


def _install(record: InstalledOffload) -> None:
    strategy = record.strategy
    components = record.components
    strategy.options = record.options
    if "deferred_weights" not in strategy.abilities:
        for component in components.values():
            for parameter in component.parameters():
                materialize(parameter)
    try:
        strategy.install(components, record.platform)
    except Exception as error:
        if isinstance(error, OmniError | MemoryError) or is_out_of_memory(error):
            raise
        raise OmniError(
            f"The offload strategy {record.offload.mode!r} failed to install "
            f"({summarize(error)}). Report this to its makers, or choose another `offload`."
        ) from error
    record.uses_library_hooks = any(map(_has_library_hooks, components.values()))
    for component in components.values():
        model = unwrapped(component)
        vars(model)[_ATTRIBUTE] = record
        if placement_hook(model) is None:
            set_placement_hook(model, DeviceHook(record.platform.device()))
