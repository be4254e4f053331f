"""Ulysses sequence parallelism: each rank takes a share of the tokens through the blocks."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from omni_core.api import InputError, OmniError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed.ulysses_exchange import (
    Exchange,
    TokenStream,
    count,
    held,
    joined,
    shares,
)
from omni_core.distributed.ulysses_plans import PLANS, WHOLE, AttentionCall
from omni_core.integrations.class_names import table_name
from omni_core.integrations.fusions import base
from omni_core.integrations.fusions import base as fusion
from omni_core.integrations.patch import is_patch_entry, patch_of
from omni_core.integrations.sdpa import AttentionScope
from omni_core.kernels.selection import difference
from omni_core.mesh.rank_group import RankGroup
from omni_core.mesh.world import Mesh
from omni_core.weights.offload.structure import role_of

# They skip by the step alone. The others look at the tokens, on which ranks would disagree.
_CACHES = ("mag_cache", "pyramid_attention_broadcast", "taylorseer_cache")
# They add to the blocks' tokens, or set processors that pick tokens by position.
_PIPELINES = ("ControlNet", "PAG", "KleinKV")
_REMEDY = "Leave `ulysses_degree` out"


def check(
    parallel: Parallel, settings: Settings, pipeline_class: type, parts: Mapping[str, nn.Module]
) -> None:
    if not _denoisers(parts):
        raise InputError(f"This model or stage has no denoiser for Ulysses to divide. {_REMEDY}.")
    if any(word in pipeline_class.__name__ for word in _PIPELINES):
        raise InputError(f"Ulysses cannot divide a {pipeline_class.__name__}. {_REMEDY}.")
    for model in _denoisers(parts):
        name = type(model).__name__
        if (plan := PLANS.get(table_name(type(model)))) is None:
            raise InputError(
                f"Ulysses cannot divide a {name}. It takes {', '.join(sorted(PLANS))}. {_REMEDY}."
            )
        for path in plan.all_cuts(model):
            if "*" not in path and not _find(model, path):
                raise InputError(f"Ulysses cannot divide a {name} that has no {path}. {_REMEDY}.")
    if settings.cache is not None and settings.cache.backend not in _CACHES:
        raise InputError(
            f"{settings.cache.backend} cannot be used with `ulysses_degree`, because each rank has "
            f"only some of the tokens. Choose from {', '.join(_CACHES)}, or leave the cache out."
        )
    if settings.cache is not None and not base.DIFFUSERS_IS_TESTED:
        raise InputError(
            "With this release of diffusers, Ulysses checks its first call against an undivided "
            "one, which a step cache would spoil. Leave the cache out."
        )


def install(pipeline: object, parts: Mapping[str, nn.Module], ranks: Mesh) -> None:
    for model in _denoisers(parts):
        _Divided(model, ranks.ulysses).install()


def _denoisers(parts: Mapping[str, nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(part for name, part in parts.items() if role_of(name, part) == "dit"))


def _find(module: nn.Module, path: str) -> list[nn.Module]:
    found = [module]
    for step in path.split(".") if path else ():
        if step in ("*", "-1"):
            children = ([*own.children()] for own in found)
            found = [child for own in children for child in (own if step == "*" else own[-1:])]
        else:
            found = [child for own in found if (child := own._modules.get(step)) is not None]
    return found


class _Divided:
    """One denoiser. It takes and gives whole tensors, as before."""

    def __init__(self, model: nn.Module, team: RankGroup) -> None:
        self.model, self.team, self.plan = model, team, PLANS[type(model).__name__]
        self.is_on = True
        self._trusted = base.DIFFUSERS_IS_TESTED
        self._lengths: dict[str, int] = {}
        """Of each stream, in the call that is running."""

    def install(self) -> None:
        model, cuts = self.model, self.plan.all_cuts(self.model)
        for path, calls in self.plan.attention.items():
            for module in _find(model, path):
                scope = patch_of(module)
                if not (isinstance(scope, AttentionScope) and is_patch_entry(module.forward)):
                    raise InputError(f"Ulysses cannot reach this model's {path}. {_REMEDY}.")
                scope.across_ranks = _Attention(self, module, calls)
        inputs, inner = partial(self._cut_inputs, cuts.pop("", {})), model.forward
        # torch's hooks run outside step caches, and so for the blocks that those skip too.
        for path, entry in cuts.items():
            for module in _find(model, path):
                if not isinstance(entry, Mapping):
                    module.register_forward_hook(partial(self._join, entry.gather_dim))
                elif all(isinstance(key, int) for key in entry):
                    module.register_forward_hook(partial(self._cut_outputs, entry, path))
                else:
                    hook = partial(self._cut_inputs, entry)
                    module.register_forward_pre_hook(hook, with_kwargs=True)

        def divided(*args: Any, **kwargs: Any) -> Any:
            self._lengths.clear()
            args, kwargs = inputs(model, args, kwargs)
            return inner(*args, **kwargs)

        @wraps(inner, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._trusted:
                return divided(*args, **kwargs)
            return self._compared(partial(divided, *args, **kwargs))

        model.forward = forward

    def layout(self, names: tuple[str, ...], here: int) -> list[TokenStream]:
        """For a sequence of which this rank has `here` tokens."""
        team, lengths = self.team, self._lengths
        cut = {name: self._stream(lengths[name]) for name in names if name != WHOLE}
        rest = here - count(*held([*cut.values()], team.size, team.rank))
        if rest < 0 or (rest and WHOLE not in names):
            raise OmniError(f"{type(self.model).__name__} attends to unplanned tokens. {_REMEDY}.")
        return [cut.get(name, TokenStream(rest, is_split=False)) for name in names]

    def _stream(self, length: int) -> TokenStream:
        """Models cannot run on no tokens. This also leaves a dimension that broadcasts."""
        return TokenStream(length, is_split=length >= self.team.size)

    def _cut(self, name: str, value: Any, cut: Any) -> Any:
        if value is None or cut is None or not self.is_on:
            return value
        if not isinstance(value, Tensor):
            return tuple(self._cut(name, *pair) for pair in zip(value, cut, strict=True))
        if cut.expected_dims not in (None, value.ndim):
            return value
        length = self._lengths[name] = value.shape[cut.split_dim]
        if not self._stream(length).is_split:
            return value
        own = shares(length, self.team.size)[self.team.rank]
        return value.narrow(cut.split_dim, own.start, count(own)).contiguous()

    def _cut_inputs(
        self, cuts: Mapping[str, Any], module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        def cut(name: str, value: Any) -> Any:
            return self._cut(name, value, cuts.get(name))

        names = list(inspect.signature(type(module).forward).parameters)[1:]
        return tuple(map(cut, names, args)), {name: cut(name, x) for name, x in kwargs.items()}

    def _cut_outputs(
        self, cuts: Mapping[int, Any], path: str, module: nn.Module, args: Any, output: Any
    ) -> Any:
        if isinstance(output, Tensor):
            return self._cut(path, output, cuts[0])
        return tuple(self._cut(path, x, cuts.get(n)) for n, x in enumerate(output))

    def _join(self, dim: int, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not self.is_on or not self._stream(length := self._lengths[self.plan.tokens]).is_split:
            return output
        return joined(self.team, output, dim, length)

    def _compared(self, call: Callable[[], Any]) -> Any:
        """The plans are known to be right only for the tested releases."""
        self.is_on = False
        try:
            expected = call()
        finally:
            self.is_on = True
        pairs = zip(tree_leaves(output := call()), tree_leaves(expected), strict=True)
        gaps = [difference(ours, whole) for ours, whole in pairs if isinstance(whole, Tensor)]
        if gap := next(filter(None, self.team.each(next(filter(None, gaps), None))), None):
            raise InputError(
                f"With this release of diffusers, a divided {type(self.model).__name__} {gap}. "
                f"{_REMEDY}, or install diffusers {fusion.TESTED_DIFFUSERS[-1]}*."
            )
        self._trusted = True
        return output


class _Attention:
    """One attention module whose keys are spread over the ranks."""

    def __init__(
        self, divided: _Divided, module: nn.Module, calls: tuple[AttentionCall, ...]
    ) -> None:
        self._divided, self._module, self._calls = divided, module, calls

    def attend(
        self, index: int, attend_locally: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        number, local = index, attend_locally
        if not self._divided.is_on:
            return local(*args, **kwargs)
        if number >= len(self._calls):
            raise self._refusal("makes more attention calls than its plan has")
        return self._attend(self._calls[number], local, *args, **kwargs)

    def finish(self, calls: int, arguments: Mapping[str, Any]) -> None:
        """Attention that we did not see would have covered only this rank's keys."""
        processor = type(self._module.processor)
        if table_name(processor) not in self._divided.plan.processors:
            raise self._refusal(f"has the processor {processor.__name__}")
        # LTX-2's guidance replaces some attention with its values.
        if calls < len(self._calls) and not arguments.get("all_perturbed"):
            raise self._refusal("does not use diffusers' native attention backend")

    def _attend(
        self,
        call: AttentionCall,
        local: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """As scaled_dot_product_attention, whose heads come before its tokens."""

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            tensors = (x.transpose(1, 2) for x in (query, key, value))
            return local(*tensors, mask, *args, **kwargs).transpose(1, 2)

        divided, mask = self._divided, attn_mask
        queries = divided.layout(call.queries, query.shape[2])
        keys = divided.layout(call.keys, key.shape[2])
        if mask is not None:
            mask = mask[(None,) * (4 - mask.ndim)]
            if divided.plan.resizes_mask:
                missing = sum(stream.length for stream in keys) - mask.shape[3]
                keep = 0 if mask.is_floating_point() else 1
                mask = functional.pad(mask, (0, missing), value=keep)
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        output = Exchange(divided.team, queries, keys).run(attend, query, key, value, mask)
        return output.transpose(1, 2)

    def _refusal(self, reason: str) -> InputError:
        name = type(self._module).__name__
        return InputError(f"Ulysses cannot divide a {name} that {reason}. {_REMEDY}.")
