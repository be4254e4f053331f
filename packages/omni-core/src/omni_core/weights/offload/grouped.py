"""Holds what "module" and "layer" share: weights wait on the host in groups, which gates load."""

import threading
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from omni_core.api import InputError, OffloadStrategy, Platform
from omni_core.config.offload import ROLES
from omni_core.internals.offload import placement_hook, set_placement_hook
from omni_core.internals.torch_modules import unwrapped
from omni_core.weights.offload import on_demand
from omni_core.weights.offload.gate import Gate
from omni_core.weights.offload.gathered import GatheredGroup, keep_shares
from omni_core.weights.offload.group import WeightGroup
from omni_core.weights.offload.hook import DeviceHook
from omni_core.weights.offload.host import keep_in_files, keep_on_host
from omni_core.weights.offload.resident import check_room, settle
from omni_core.weights.offload.structure import private_parameters, role_of
from omni_core.weights.offload.weight import is_elsewhere, ordinary_tensors, tracked, weight_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class GroupedOffload(OffloadStrategy):
    """A GroupedOffload divides components into units, each of whose weights load together.

    A unit is a block, or a whole component. Its parameters' values are made from their `Weight`
    records whenever it loads, so LoRAs and casts cost no memory while it is on the host.
    """

    abilities = frozenset(
        {
            "lora",
            "step_cache",
            "ranks",
            "pipeline_parallel",
            "components",
            "pin_memory",
            "deferred_weights",
        }
    )

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.groups: dict[nn.Module, list[WeightGroup]] = {}
        """The groups of each component on which it is installed."""

    @abstractmethod
    def enter(self, group: WeightGroup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Loads a group whose unit is about to run, and returns the arguments to run it with."""

    @abstractmethod
    def leave(self, group: WeightGroup) -> None:
        """Runs after the group's unit has finished or failed."""

    @abstractmethod
    def before_vae(self, vae: nn.Module) -> None:
        """Makes room for a VAE that is about to encode or decode."""

    @abstractmethod
    def _units_of(self, component: nn.Module, role: str | None) -> list[nn.Module]:
        """Returns the modules of an offloaded component that load as a whole."""

    @abstractmethod
    def _add_gates(
        self, component: nn.Module, role: str | None, groups: dict[nn.Module, WeightGroup]
    ) -> None:
        """Arranges for each unit's group to be loaded before the unit runs."""

    def refusal(self, components: Mapping[str, nn.Module], platform: Platform) -> str | None:
        for name, component in self._offloaded(components).items():
            class_names = {type(weight).__name__ for weight in component.parameters()}
            if subclasses := class_names - {"Parameter"}:
                return f"{name} has weights of the kind {min(subclasses)}, which cannot be swapped"
        return None

    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        if self.groups:
            raise InputError("This offload strategy already serves a model. Make one for each.")
        units = self._parameters_by_unit(components)
        offloaded: set[Tensor] = set()
        for component_units in units.values():
            offloaded.update(*component_units.values())
        check_room(components, platform, apart_from=offloaded)

        self.platform = platform
        self._reset()
        groups = {name: self._make_groups(name, units[name]) for name in units}
        self._move_to_host([group for name in groups for group in groups[name].values()])
        for name, component in _distinct(components).items():
            role = role_of(name, component)
            self.groups[component] = list(groups.get(name, {}).values())
            self._add_gates(component, role, groups.get(name, {}))
            set_placement_hook(unwrapped(component), _ComponentHook(self, component, role))
        try:
            settle(components, platform.device())
        except BaseException:
            self.uninstall(components, platform)  # The core does not record a failed install.
            raise

    def uninstall(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        for component in components.values():
            hook = placement_hook(unwrapped(component))
            if not isinstance(hook, _ComponentHook):
                continue
            set_placement_hook(unwrapped(component), None)
            hook.state_dict_hook.remove()
            for group in self.groups.pop(hook.component):
                group.evict()
                group.weights = []
            for module in (hook.component, *component.modules()):
                Gate.detach(module)
            seldom_used = on_demand.parameters_of(component)
            for weight in tracked(component):
                if weight.parameter not in seldom_used:
                    weight.group = None

    @contextmanager
    def changing_weights(
        self, components: Mapping[str, nn.Module], platform: Platform
    ) -> Iterator[None]:
        yield  # A changed `Weight` record takes effect when its group next loads.

    def _reset(self) -> None:
        """Forgets what an earlier installation was doing."""

    def _is_offloaded(self, name: str, role: str | None) -> bool:
        if self.options.components is None:
            return role in ROLES
        return name in self.options.components

    def _is_gathered(self, name: str) -> bool:
        return name in self.options.allgather and self.options.allgather_ranks > 1

    def _offloaded(self, components: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        return {
            name: component
            for name, component in components.items()
            if self._is_offloaded(name, role_of(name, component))
        }

    def _parameters_by_unit(
        self, components: Mapping[str, nn.Module]
    ) -> dict[str, dict[nn.Module, list[Tensor]]]:
        """Returns each offloaded component's units, with the parameters that move with them.

        A parameter that a unit shares with anything else stays resident.
        """
        private_to = private_parameters(components)
        seldom_used = on_demand.parameters_of(*components.values())
        units = {}
        for name, component in self._offloaded(_distinct(components)).items():
            units[name] = {
                unit: [
                    weight
                    for weight in private_to(unit)
                    if not is_elsewhere(weight) and weight not in seldom_used
                ]
                for unit in self._units_of(component, role_of(name, component))
            }
        return units

    def _make_groups(
        self, name: str, units: dict[nn.Module, list[Tensor]]
    ) -> dict[nn.Module, WeightGroup]:
        groups: dict[nn.Module, WeightGroup] = {}
        for unit, parameters in units.items():
            weights = [weight_of(parameter) for parameter in parameters]
            if self._is_gathered(name):
                groups[unit] = GatheredGroup(weights, self.platform, self.options.rank_group)
            else:
                groups[unit] = WeightGroup(weights, self.platform)
        return groups

    def _move_to_host(self, groups: list[WeightGroup]) -> None:
        gathered = [group for group in groups if isinstance(group, GatheredGroup)]
        weights = [weight for group in groups for weight in group.weights]
        shared = [weight for weight in weights if isinstance(weight.group, GatheredGroup)]
        local = [weight for weight in weights if not isinstance(weight.group, GatheredGroup)]
        try:
            with ordinary_tensors():
                keep_in_files(shared)
                keep_shares(gathered, self.platform, self.options.pin_memory)
                keep_on_host(local, self.platform, self.options.pin_memory)
                for weight in weights:
                    if weight.edit is not None:
                        weight.edit = weight.edit.to(self.platform.device())
        except BaseException:
            for weight in weights:
                weight.group = None
            raise

    def __getstate__(self) -> NoReturn:
        raise InputError("An offloaded model cannot be copied or pickled. Copy it before offload.")


class _ComponentHook(DeviceHook):
    """Also tells the strategy when a VAE is about to run, and keeps `state_dict()` true."""

    def __init__(self, strategy: GroupedOffload, component: nn.Module, role: str | None) -> None:
        super().__init__(strategy.platform.device())
        self.strategy = strategy
        self.component = component
        self.role = role
        model = unwrapped(component)
        self.state_dict_hook = model.register_state_dict_post_hook(_fill_placeholders)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def pre_forward(self, module: nn.Module) -> None:
        """Is called by diffusers before a VAE encodes or decodes."""
        if self.role == "vae":
            with self.strategy.lock:
                self.strategy.before_vae(self.component)


def _distinct(components: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Returns each module under its first name only, since a pipeline may list one twice."""
    first_names: dict[nn.Module, str] = {}
    for name, component in components.items():
        first_names.setdefault(component, name)
    return {name: component for component, name in first_names.items()}


def _fill_placeholders(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Puts real values in a state dict, where an offloaded parameter holds NaN."""
    for name, parameter in module.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        weight = weight_of(parameter)
        if weight.is_placeholder and state.get(name) is not parameter:
            state[name] = weight.values_on(parameter.device)
