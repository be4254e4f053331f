"""The module and layer strategies."""

import threading
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from omni_core.api import InputError, OffloadStrategy, Platform
from omni_core.config.offload import Offload
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.memory.heap import trim
from omni_core.weights.offload.gate import Gate
from omni_core.weights.offload.gathered import Gathered, keep_shares
from omni_core.weights.offload.group import Group, is_separate, ordinary_tensors
from omni_core.weights.offload.host import keep_in_files, keep_on_host
from omni_core.weights.offload.resident import check_room, settle
from omni_core.weights.offload.structure import blocks_of, role_of, units_of, unwrapped
from omni_core.weights.offload.weight import tracked, weight_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_TRIM_EVERY = 16


class Offloading(OffloadStrategy):
    def __init__(self, offload: Offload, resident_layers: int, team: RankGroup) -> None:
        """The team is the ranks that run the same blocks."""
        self.team, self._gathered = team, offload.allgather if team.size > 1 else ()
        self.offload, self.resident_layers = offload, max(resident_layers, offload.resident_layers)
        self.lock = threading.RLock()
        self.groups: dict[nn.Module, list[Group]] = {}

    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        units = units_of(components, self.offload, self.resident_layers)
        away = dict.fromkeys(p for own in units.values() for unit in own.values() for p in unit)
        check_room(components, platform, apart_from=away)
        uninstall(components)
        self.platform = platform
        made = {
            name: {u: self._group(role_of(name, components[name]), own[u]) for u in own}
            for name, own in units.items()
        }
        self._keep([group for own in made.values() for group in own.values()])
        for name, module in components.items():
            if module not in self.groups:
                groups = made.get(name, {})
                self.groups[module] = list(groups.values())
                self._attach(module, role_of(name, module), groups)
                _Hook(self, module, role_of(name, module))
        settle(components, platform.device())

    def _group(self, role: str | None, parameters: list[Tensor]) -> Group:
        weights = list(map(weight_of, parameters))
        if role in self._gathered:
            return Gathered(weights, self.platform, self.team)
        return Group(weights, self.platform)

    def _keep(self, groups: list[Group]) -> None:
        shared = [group for group in groups if isinstance(group, Gathered)]
        local = [w for group in groups if group not in shared for w in group.weights]
        pin, device = self.offload.pin_memory, self.platform.device()
        try:
            with ordinary_tensors():
                keep_in_files([weight for group in shared for weight in group.weights])
                keep_shares(shared, self.platform, pin)
                keep_on_host(local, self.platform, pin)
                for weight in (weight for group in groups for weight in group.weights):
                    weight.edit = weight.edit and weight.edit.to(device)
        except BaseException:
            for weight in (weight for group in groups for weight in group.weights):
                weight.group = None
            raise

    def start_request(self) -> None:
        """Brings the ranks to the same state, wherever each left the last request."""

    def _attach(self, module: nn.Module, role: str | None, groups: dict[nn.Module, Group]) -> None:
        raise NotImplementedError

    def before_vae(self, vae: nn.Module) -> None:
        """Makes room for it."""
        raise NotImplementedError

    def __getstate__(self) -> NoReturn:
        raise InputError("An offloaded model cannot be copied or pickled. Copy it before offload.")


class ModuleOffload(Offloading):
    """One component is on the device at a time. It stays until another is called."""

    _active: Group | None = None

    def _attach(self, module: nn.Module, role: str | None, groups: dict[nn.Module, Group]) -> None:
        if role is None:
            return
        group = groups.get(module) or Group([], self.platform)
        self.groups[module] = [group]
        gated = [] if role == "vae" else [module]
        for part in (*gated, *(_entrances(unwrapped(module), role) if group.weights else ())):
            Gate.put(part, self, group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not group.loaded:
            if self._active is not None:
                self._active.evict()
            self._active = group
            group.load()
        if not is_separate(self.platform):
            return args, kwargs
        # While its weights are away, a model says that it is on the host.
        return tree_map_only(Tensor, lambda x: x.to(group.device), (args, kwargs))  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, group: Group) -> None:
        pass

    def before_vae(self, vae: nn.Module) -> None:
        self.enter(self.groups[vae][0], (), {})


def _entrances(model: nn.Module, role: str) -> list[nn.Module]:
    """Pipelines also call a model's parts, such as a text encoder's layers or a VAE's `_encode`."""
    if role == "vae":
        first = ("post_quant_conv", "encoder.conv_in", "decoder.conv_in")
        return [part for name, part in model.named_modules() if name in first]
    embeddings = [part for part in model.modules() if isinstance(part, nn.Embedding)]
    children = [part for part in model.children() if list(part.parameters())]
    return [*children, *embeddings, *(blocks_of(model) if role == "text_encoder" else ())]


class LayerOffload(Offloading):
    """One block is on the device at a time, while the next is copied."""

    def install(self, components: Mapping[str, nn.Module], platform: Platform) -> None:
        self._stream = platform.stream() if is_separate(platform) else None
        self._blocks_run = 0
        self._after: dict[Group, Group] = {}
        self._last: Group | None = None
        self._coming: Group | None = None
        super().install(components, platform)
        self._listed = dict(self._after)

    def start_request(self) -> None:
        if self._gathered:  # What is prefetched decides which collectives are made.
            self._expect(None)
            self._last, self._after = None, dict(self._listed)

    def _attach(self, module: nn.Module, role: str | None, groups: dict[nn.Module, Group]) -> None:
        order = list(groups.values())
        self._after.update(pairwise(order + order[:1] if role == "dit" else order))
        for block, group in groups.items():
            Gate.put(block, self, group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not group.loaded:
            if self._last is not None:  # Blocks need not run in the order in which they are listed.
                self._after[self._last] = group
            self._expect(group)
            group.load()
            self._last, self._coming = group, None
            if (following := self._after.get(group, group)) is not group:
                self._coming = following
                following.prefetch(self._stream)
        return args, kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, group: Group) -> None:
        group.evict()
        self._blocks_run += 1
        if self._stream is None and self._blocks_run % _TRIM_EVERY == 0:
            trim()

    def before_vae(self, vae: nn.Module) -> None:
        self._expect(None)
        self._last = None

    def _expect(self, group: Group | None) -> None:
        if self._coming is not None and self._coming is not group:
            self._coming.evict()
        self._coming = group


class _Hook:
    """What diffusers looks for on each component: where it runs, and whom to tell before a VAE
    encodes or decodes."""

    def __init__(self, strategy: Offloading, module: nn.Module, role: str | None) -> None:
        self.strategy, self.module, self.role = strategy, module, role
        self.execution_device = strategy.platform.device()
        self.saving = unwrapped(module).register_state_dict_post_hook(_fill_placeholders)
        vars(unwrapped(module))["_hf_hook"] = self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def pre_forward(self, module: nn.Module) -> None:
        if self.role == "vae":
            with self.strategy.lock:
                self.strategy.before_vae(self.module)

    def detach_hook(self, module: nn.Module) -> NoReturn:
        raise InputError("omni offloads this model. Call optimize(..., offload=False) first.")


def _fill_placeholders(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in module.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if weight_of(parameter).is_placeholder and state.get(name) is not parameter:
            state[name] = weight_of(parameter).made_on(parameter.device)


def strategy_of(module: nn.Module) -> Offloading | None:
    hook = vars(unwrapped(module)).get("_hf_hook")
    return hook.strategy if isinstance(hook, _Hook) else None


def start_request(components: Mapping[str, nn.Module]) -> None:
    for strategy in {strategy_of(component) for component in components.values()}:
        if strategy:
            strategy.start_request()


def check_owner(components: Mapping[str, nn.Module]) -> None:
    for name, component in components.items():
        for module in component.modules():
            theirs = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
            foreign = not isinstance(vars(module).get("_hf_hook"), _Hook | None)
            if foreign or {"group_offloading", "layerwise_casting"} & set(theirs):
                raise InputError(
                    f"Another library's hooks already move or cast the weights of {name}. Load "
                    "the model without them, and use `offload` instead."
                )


def uninstall(components: Mapping[str, nn.Module]) -> None:
    """Leaves the weights on the host."""
    for component in components.values():
        if strategy := strategy_of(component):
            hook = vars(unwrapped(component)).pop("_hf_hook")
            hook.saving.remove()
            for group in strategy.groups[hook.module]:
                group.evict()
                group.weights = []
            for module in (hook.module, *component.modules()):
                Gate.take(module)
            for weight in tracked(component):
                weight.group = None
