"""Reads a model's roles, blocks and declared offload strategies. None of this needs weights."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.config.offload import STRATEGIES
from omni_core.internals.offload import block_class_names
from omni_core.internals.torch_modules import unwrapped
from omni_core.plugin.errors import unknown

DECLARATION = "_offload_strategies"
"""The attribute, or configuration key, in which a model lists the strategies that it supports."""


def role_of(name: str, module: nn.Module) -> str | None:
    """Returns what a component is: "dit" for any denoiser, "text_encoder", "vae" or None."""
    is_bare_model = name == type(module).__name__  # Without a pipeline, that is its name.
    model = unwrapped(module)
    if hasattr(model, "encode") and hasattr(model, "decode"):
        return "vae"
    if is_bare_model:
        return "text_encoder" if hasattr(model, "base_model_prefix") else "dit"
    if name.startswith("text_encoder"):
        return "text_encoder"
    return "dit" if name in ("unet", "prior") or "transformer" in name else None


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Returns a model's blocks: the repeated parts that run whole, one after another.

    They are the modules of the classes that the model declares as blocks. If those have under half
    as many bytes as the members of its `ModuleList`s, the members are used instead.
    """
    model = unwrapped(model)
    if isinstance(nets := getattr(model, "nets", None), nn.ModuleList):  # Several ControlNets.
        return [block for net in nets for block in blocks_of(net)]
    named = _distinct_with_weights(_innermost_of_classes(model, block_class_names(model)))
    listed = _distinct_with_weights(_list_members(model, is_root=True))
    return (
        named
        if 2 * sum(map(parameter_bytes, named)) >= sum(map(parameter_bytes, listed))
        else listed
    )


def _innermost_of_classes(module: nn.Module, class_names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        inner = list(_innermost_of_classes(child, class_names))
        if inner:
            yield from inner
        elif type(child).__name__ in class_names:
            yield child


def _list_members(module: nn.Module, is_root: bool = False) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList) or (is_root and isinstance(module, nn.Sequential))
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _list_members(child)


def _distinct_with_weights(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in dict.fromkeys(modules) if parameter_bytes(module)]


def parameter_bytes(module: nn.Module) -> int:
    """Returns the bytes of a module's parameters."""
    return sum(parameter.nbytes for parameter in module.parameters())


def split_blocks(blocks: Sequence[nn.Module], count: int) -> list[list[nn.Module]]:
    """Divides blocks, in order, into `count` runs, so that the largest has the fewest bytes."""
    sizes = [parameter_bytes(block) for block in blocks]

    def pack(limit: int) -> list[list[nn.Module]]:
        runs: list[list[nn.Module]] = []
        run_bytes = 0
        for index, (block, size) in enumerate(zip(blocks, sizes, strict=True)):
            each_needs_a_run = len(blocks) - index <= count - len(runs)
            if not runs or run_bytes + size > limit or each_needs_a_run:
                runs.append([])
                run_bytes = 0
            runs[-1].append(block)
            run_bytes += size
        return runs

    limits = range(max(sizes, default=0), sum(sizes) + 1)
    # This is a binary search for the smallest limit that needs no more than `count` runs.
    first_that_fits = bisect_left(limits, True, key=lambda limit: len(pack(limit)) <= count)
    return pack(limits[first_that_fits])


def private_parameters(components: Mapping[str, nn.Module]) -> Callable[[nn.Module], list[Tensor]]:
    """Returns a function that gives those of a module's parameters that nothing else uses."""
    uses: Counter[Tensor] = Counter()
    for component in set(components.values()):
        uses.update(_each_use(component))
    for component in components.values():
        with suppress(AttributeError):  # DiT's output layer calls this part of its first block.
            uses.update(component.get_submodule("transformer_blocks.0.norm1.emb").parameters())

    def private_to(module: nn.Module) -> list[Tensor]:
        uses_inside = Counter(_each_use(module))
        return [parameter for parameter, count in uses_inside.items() if count == uses[parameter]]

    return private_to


def _each_use(module: nn.Module) -> Iterator[Tensor]:
    return (parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def declared_strategies(owner: Any, config: Any = None) -> Collection[str]:
    """Returns the strategies that a pipeline or a model supports: all, unless it lists some.

    The list is read from its configuration, or else from an attribute of the same name.
    """
    if config is None:
        config = getattr(owner, "config", None)
    if isinstance(config, Mapping):
        names = config.get(DECLARATION)
    else:
        names = getattr(config, DECLARATION, None)
    if names is None:
        names = getattr(owner, DECLARATION, None)
    if names is None:
        return STRATEGIES
    if not isinstance(names, list | tuple | set | frozenset):
        raise InputError(f'`{DECLARATION}` must be a list such as ["module"], not {names!r}.')
    for name in names:
        if name not in STRATEGIES:
            raise unknown(f"strategy in `{DECLARATION}`:", name, STRATEGIES)
    return ("none", *names)


def allows(declared: Collection[str], strategy: str) -> bool:
    """Returns whether a model's declaration allows a strategy.

    A model cannot know a backend's strategies, so one that rules out any of omni's rules out those.
    """
    return strategy in declared or set(STRATEGIES) <= set(declared)
