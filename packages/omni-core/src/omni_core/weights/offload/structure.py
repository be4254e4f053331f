"""What a model's structure, and its own declaration, say about offloading it. Needs no weights."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.config.offload import STRATEGIES, Offload
from omni_core.plugin.errors import unknown
from omni_core.weights.offload.weight import is_elsewhere

DECLARATION = "_offload_strategies"


def unwrapped(module: Any) -> Any:
    """The model inside a torch.compile wrapper."""
    return getattr(module, "_orig_mod", module)


def role_of(name: str, module: nn.Module) -> str | None:
    """A bare model is listed under its class's name."""
    bare, module = name == type(module).__name__, unwrapped(module)
    if hasattr(module, "encode") and hasattr(module, "decode"):
        return "vae"
    if bare:
        return "text_encoder" if hasattr(module, "base_model_prefix") else "dit"
    if name.startswith("text_encoder"):
        return "text_encoder"
    return "dit" if name in ("unet", "prior") or "transformer" in name else None


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The repeated parts that run whole, one after another: those of the classes that the model
    names, or else the members of its lists."""
    model = unwrapped(model)
    names = {
        name
        for attribute in ("_repeated_blocks", "_no_split_modules")
        for name in getattr(model, attribute, None) or ()
    }

    def named(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            inner = list(named(child))
            yield from inner or ([child] if type(child).__name__ in names else [])

    def listed(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            whole = isinstance(module, nn.ModuleList | nn.Sequential) and not _is_list(child)
            yield from [child] if whole and (module is model or _is_list(module)) else listed(child)

    declared, found = (
        [b for b in dict.fromkeys(way(model)) if size_of(b)] for way in (named, listed)
    )
    return declared if 2 * sum(map(size_of, declared)) >= sum(map(size_of, found)) else found


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def size_of(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def runs_of(blocks: Sequence[nn.Module], count: int) -> list[list[nn.Module]]:
    """Divides them, in order, into so many runs, of which the largest has the fewest bytes."""
    sizes = list(map(size_of, blocks))

    def packed(limit: int) -> list[list[nn.Module]]:
        runs: list[list[nn.Module]] = []
        held = 0
        for index, (block, size) in enumerate(zip(blocks, sizes, strict=True)):
            if not runs or held + size > limit or len(blocks) - index <= count - len(runs):
                runs.append([])
                held = 0
            runs[-1].append(block)
            held += size
        return runs

    limits = range(max(sizes, default=0), sum(sizes) + 1)
    return packed(limits[bisect_left(limits, True, key=lambda limit: len(packed(limit)) <= count)])


def private_parameters(components: Mapping[str, nn.Module]) -> Callable[[nn.Module], list[Tensor]]:
    """Gives those of a module's parameters that nothing outside it uses."""
    uses = Counter(p for module in set(components.values()) for p in _each_use(module))
    for module in components.values():
        with suppress(AttributeError):  # DiT's output layer calls this part of its first block.
            uses.update(module.get_submodule("transformer_blocks.0.norm1.emb").parameters())
    return lambda unit: [p for p, count in Counter(_each_use(unit)).items() if count == uses[p]]


def units_of(
    components: Mapping[str, nn.Module], offload: Offload, resident_layers: int
) -> dict[str, dict[nn.Module, list[Tensor]]]:
    """For each offloaded component, the modules that load as a unit, with their parameters. A
    parameter that two units, or a unit and anything else, share stays resident."""
    distinct = {module: name for name, module in reversed(list(components.items()))}
    private, found = private_parameters(components), {}
    for module, name in reversed(distinct.items()):
        if (role := role_of(name, module)) in offload.components:
            kept = resident_layers if role == "dit" else 0
            own = [b for b in blocks_of(module) if not any(map(is_elsewhere, b.parameters()))]
            units = [module] if offload.mode == "module" else own[kept:]
            found[name] = {u: [p for p in private(u) if not is_elsewhere(p)] for u in units}
    return found


def _each_use(module: nn.Module) -> Iterator[Tensor]:
    return (parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def declared_by(owner: Any, config: Any = None) -> Collection[str]:
    """From an attribute of a pipeline or a model, or the same key in its configuration."""
    config = getattr(owner, "config", None) if config is None else config
    own = (
        config.get(DECLARATION)
        if isinstance(config, Mapping)
        else getattr(config, DECLARATION, None)
    )
    own = getattr(owner, DECLARATION, None) if own is None else own
    if own is None:
        return STRATEGIES
    if not isinstance(own, list | tuple | set | frozenset):
        raise InputError(f'`{DECLARATION}` must be a list such as ["module"], not {own!r}.')
    for name in own:
        if name not in STRATEGIES:
            raise unknown(f"strategy in `{DECLARATION}`:", name, STRATEGIES)
    return ("none", *own)


def check(offload: Offload, components: Mapping[str, nn.Module], declared: Collection[str]) -> None:
    if not (reason := obstacle(offload, components, declared)):
        return
    others = (Offload(mode=mode, components=offload.components) for mode in ("module", "layer"))
    usable = [other.mode for other in others if not obstacle(other, components, declared)]
    raise InputError(
        f"{offload.strategy.capitalize()} offload is refused: {reason}. Choose from: "
        f"{', '.join(['auto', 'none', *usable])}."
    )


def obstacle(
    offload: Offload, components: Mapping[str, nn.Module], declared: Collection[str]
) -> str | None:
    if offload.mode == "none":
        return None
    if offload.strategy not in declared:
        return "this model declares that it does not support it"
    chosen = {n: m for n, m in components.items() if role_of(n, m) in offload.components}
    if not chosen:
        return f"this model has no {' or '.join(offload.components)} that can be offloaded"
    for name, module in chosen.items():
        if offload.strategy not in declared_by(unwrapped(module)):
            return f"{name} declares that it does not support it"
        if kinds := {type(p).__name__ for p in module.parameters()} - {"Parameter"}:
            return f"{name} has weights of the kind {min(kinds)}, which cannot be swapped"
    if offload.mode == "layer":
        counts = {name: len(blocks_of(module)) for name, module in chosen.items()}
        for name, count in counts.items():
            is_dit = role_of(name, chosen[name]) == "dit"
            if not count and (is_dit or not any(counts.values())):
                return f"{name} has no list of blocks"
            if is_dit and offload.resident_layers > count:
                return f"`resident_layers` is {offload.resident_layers}, and {name} has {count}"
    return None
