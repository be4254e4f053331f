"""Implements Ulysses sequence parallelism: each rank runs the blocks on a share of the tokens."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import InputError, OmniError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed.ulysses_exchange import (
    AttentionExchange,
    TokenStream,
    gather_stream,
    length_of,
    shares,
    tokens_on_rank,
)
from omni_core.distributed.ulysses_plans import WHOLE, AttentionCall, UlyssesPlan, ulysses_plan_of
from omni_core.integrations.class_names import table_name
from omni_core.integrations.fusions import base as fusion
from omni_core.integrations.patch import is_patch_entry, parameter_names, patch_of
from omni_core.integrations.sdpa import AttentionScope, with_four_dimensions
from omni_core.internals.torch_modules import children_of
from omni_core.internals.torch_pytree import tree_leaves
from omni_core.kernels.tolerances import difference
from omni_core.mesh.rank_group import RankGroup
from omni_core.mesh.world import Mesh
from omni_core.plugin.families import family_table
from omni_core.weights.offload.structure import role_of

# These decide what to skip by the step alone. The others read the tokens, so ranks would disagree.
_USABLE_CACHES = ("mag_cache", "pyramid_attention_broadcast", "taylorseer_cache")
# Parts of the names of pipelines, in any family, that add to the blocks' tokens, or that set
# processors which pick tokens by position.
_REFUSED_PIPELINES = ("ControlNet", "PAG")
_REMEDY = "Leave `ulysses_degree` out"


def check(
    parallel: Parallel,
    settings: Settings,
    pipeline_class: type,
    components: Mapping[str, nn.Module],
) -> None:
    """Refuses a pipeline whose tokens cannot be divided, with these settings."""
    models = _denoisers(components)
    if not models:
        raise InputError(f"This model or stage has no denoiser for Ulysses to divide. {_REMEDY}.")
    _refuse_pipeline(pipeline_class, _REFUSED_PIPELINES)
    for model in models:
        plan = _required_plan(model)
        _refuse_pipeline(pipeline_class, plan.refused_pipelines)
        for path in plan.all_cuts(model):
            if "*" not in path and not _modules_at(model, path):
                name = type(model).__name__
                raise InputError(f"Ulysses cannot divide a {name} that has no {path}. {_REMEDY}.")
    if settings.cache is None:
        return
    if settings.cache.backend not in _USABLE_CACHES:
        raise InputError(
            f"{settings.cache.backend} cannot be used with `ulysses_degree`, because each rank has "
            f"only some of the tokens. Choose from {', '.join(_USABLE_CACHES)}, or leave the cache "
            "out."
        )
    if not fusion.DIFFUSERS_IS_TESTED:
        raise InputError(
            "With this release of diffusers, Ulysses checks its first call against an undivided "
            "one, which a step cache would spoil. Leave the cache out."
        )


def install(pipeline: object, components: Mapping[str, nn.Module], mesh: Mesh) -> None:
    """Makes each denoiser, which must be routed already, compute only this rank's tokens."""
    for model in _denoisers(components):
        _DividedDenoiser(model, _required_plan(model), mesh.ulysses).install()


def _denoisers(components: Mapping[str, nn.Module]) -> list[nn.Module]:
    models = (model for name, model in components.items() if role_of(name, model) == "dit")
    return list(dict.fromkeys(models))


def _required_plan(model: nn.Module) -> UlyssesPlan:
    plan = ulysses_plan_of(model)
    if plan is None:
        planned = ", ".join(sorted(family_table("ulysses_plans")))
        raise InputError(
            f"Ulysses cannot divide a {type(model).__name__}. It takes {planned}. {_REMEDY}."
        )
    return plan


def _refuse_pipeline(pipeline_class: type, name_parts: tuple[str, ...]) -> None:
    if any(name_part in pipeline_class.__name__ for name_part in name_parts):
        raise InputError(f"Ulysses cannot divide a {pipeline_class.__name__}. {_REMEDY}.")


def _modules_at(model: nn.Module, path: str) -> list[nn.Module]:
    """Returns the modules that a plan's path names."""
    modules = [model]
    if not path:
        return modules
    for name in path.split("."):
        modules = [child for module in modules for child in _children_named(module, name)]
    return modules


def _children_named(module: nn.Module, name: str) -> list[nn.Module]:
    if name == "*":
        return list(module.children())
    if name == "-1":
        return list(module.children())[-1:]
    child = children_of(module).get(name)
    return [] if child is None else [child]


class _DividedDenoiser:
    """Cuts and joins one denoiser's tokens. It still takes and returns whole tensors."""

    def __init__(self, model: nn.Module, plan: UlyssesPlan, group: RankGroup) -> None:
        self.model = model
        self.plan = plan
        self.group = group
        self.is_dividing = True
        """It is False only during the undivided call that a first call is compared with."""
        self._is_trusted = fusion.DIFFUSERS_IS_TESTED
        self._stream_lengths: dict[str, int] = {}
        """The whole length of each stream, in the call that is running."""

    def install(self) -> None:
        for path, calls in self.plan.attention.items():
            for module in _modules_at(self.model, path):
                scope = patch_of(module)
                if not (isinstance(scope, AttentionScope) and is_patch_entry(module.forward)):
                    raise InputError(f"Ulysses cannot reach this model's {path}. {_REMEDY}.")
                scope.across_ranks = _DividedAttention(self, module, calls)
        cuts = self.plan.all_cuts(self.model)
        self._wrap_forward(cuts.pop("", {}))
        for path, entry in cuts.items():
            for module in _modules_at(self.model, path):
                self._hook(module, path, entry)

    def _hook(self, module: nn.Module, path: str, entry: Any) -> None:
        """Applies an entry of the plan's `cuts`: a join, cuts of outputs, or cuts of arguments."""
        # torch's hooks run outside step caches, and so for the blocks that those skip too.
        if not isinstance(entry, Mapping):
            module.register_forward_hook(partial(self._join_output, entry.gather_dim))
        elif all(isinstance(key, int) for key in entry):
            module.register_forward_hook(partial(self._cut_outputs, entry, path))
        else:
            module.register_forward_pre_hook(partial(self._cut_inputs, entry), with_kwargs=True)

    def _wrap_forward(self, input_cuts: Mapping[str, Any]) -> None:
        inner = self.model.forward

        def divided(*args: Any, **kwargs: Any) -> Any:
            self._stream_lengths.clear()
            args, kwargs = self._cut_inputs(input_cuts, self.model, args, kwargs)
            return inner(*args, **kwargs)

        @wraps(inner, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._is_trusted:
                return divided(*args, **kwargs)
            return self._run_and_compare(partial(divided, *args, **kwargs))

        self.model.forward = forward

    def streams(self, names: tuple[str, ...], local_length: int) -> list[TokenStream]:
        """Describes the streams of a sequence, of which this rank has `local_length` tokens.

        The cut streams' lengths were noted as they were cut. The tokens left over are `WHOLE`.
        """
        cut = {name: self._stream(self._stream_lengths[name]) for name in names if name != WHOLE}
        local_shares = tokens_on_rank(list(cut.values()), self.group.size, self.group.rank)
        whole_length = local_length - length_of(*local_shares)
        if whole_length < 0 or (whole_length and WHOLE not in names):
            raise OmniError(f"{type(self.model).__name__} attends to unplanned tokens. {_REMEDY}.")
        return [cut.get(name, TokenStream(whole_length, is_split=False)) for name in names]

    def _stream(self, length: int) -> TokenStream:
        # Models cannot run on no tokens, so a very short stream stays whole. That also leaves alone
        # a dimension that broadcasts.
        return TokenStream(length, is_split=length >= self.group.size)

    def _cut(self, stream_name: str, value: Any, cut: Any) -> Any:
        """Returns this rank's share of a tensor, or of each of a tuple, and notes its length."""
        if value is None or cut is None or not self.is_dividing:
            return value
        if not isinstance(value, Tensor):
            pairs = zip(value, cut, strict=True)
            return tuple(self._cut(stream_name, item, item_cut) for item, item_cut in pairs)
        if cut.expected_dims not in (None, value.ndim):
            return value
        length = value.shape[cut.split_dim]
        self._stream_lengths[stream_name] = length
        if not self._stream(length).is_split:
            return value
        share = shares(length, self.group.size)[self.group.rank]
        return value.narrow(cut.split_dim, share.start, length_of(share)).contiguous()

    def _cut_inputs(
        self, cuts: Mapping[str, Any], module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        def cut(name: str, value: Any) -> Any:
            return self._cut(name, value, cuts.get(name))

        args = tuple(map(cut, parameter_names(type(module).forward), args))
        return args, {name: cut(name, value) for name, value in kwargs.items()}

    def _cut_outputs(
        self, cuts: Mapping[int, Any], path: str, module: nn.Module, args: Any, output: Any
    ) -> Any:
        if isinstance(output, Tensor):
            return self._cut(path, output, cuts[0])
        return tuple(self._cut(path, item, cuts.get(index)) for index, item in enumerate(output))

    def _join_output(self, dim: int, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not self.is_dividing:
            return output
        stream = self._stream(self._stream_lengths[self.plan.joined_stream])
        return gather_stream(self.group, output, dim, stream.length) if stream.is_split else output

    def _run_and_compare(self, call: Callable[[], Any]) -> Any:
        """Makes a call undivided and then divided, and raises on every rank if the two differ.

        The plans are known to be right only for the tested releases of diffusers.
        """
        self.is_dividing = False
        try:
            expected = call()
        finally:
            self.is_dividing = True
        output = call()
        for mismatch in self.group.all_gather_values(_first_difference(output, expected)):
            if mismatch:
                raise InputError(
                    f"With this release of diffusers, a divided {type(self.model).__name__} "
                    f"{mismatch}. {_REMEDY}, or install diffusers {fusion.TESTED_DIFFUSERS[-1]}*."
                )
        self._is_trusted = True
        return output


def _first_difference(output: Any, expected: Any) -> str | None:
    for actual, wanted in zip(tree_leaves(output), tree_leaves(expected), strict=True):
        mismatch = difference(actual, wanted) if isinstance(wanted, Tensor) else None
        if mismatch:
            return mismatch
    return None


class _DividedAttention:
    """Runs the calls of one attention module whose keys are spread over the ranks."""

    def __init__(
        self, denoiser: _DividedDenoiser, module: nn.Module, calls: tuple[AttentionCall, ...]
    ) -> None:
        self._denoiser = denoiser
        self._module = module
        self._calls = calls

    def attend(
        self, index: int, attend_locally: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if not self._denoiser.is_dividing:
            return attend_locally(*args, **kwargs)
        if index >= len(self._calls):
            raise self._refusal("makes more attention calls than its plan has")
        return self._attend_across_ranks(self._calls[index], attend_locally, *args, **kwargs)

    def finish(self, calls: int, arguments: Mapping[str, Any]) -> None:
        """Refuses a forward that may have attended without us, and so over one rank's keys only."""
        plan = self._denoiser.plan
        processor = getattr(self._module, "processor", None)
        if processor is not None and table_name(type(processor)) not in plan.processors:
            raise self._refusal(f"has the processor {type(processor).__name__}")
        was_skipped = plan.skip_argument is not None and arguments.get(plan.skip_argument)
        if calls < len(self._calls) and not was_skipped:
            raise self._refusal("does not use diffusers' native attention backend")

    def _attend_across_ranks(
        self,
        call: AttentionCall,
        attend_locally: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Takes the arguments of scaled_dot_product_attention, whose heads come before tokens."""

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            heads_first = (x.transpose(1, 2) for x in (query, key, value))
            return attend_locally(*heads_first, mask, *args, **kwargs).transpose(1, 2)

        denoiser = self._denoiser
        query_streams = denoiser.streams(call.queries, query.shape[2])
        key_streams = denoiser.streams(call.keys, key.shape[2])
        mask = None if attn_mask is None else with_four_dimensions(attn_mask)
        if mask is not None and denoiser.plan.resizes_mask:
            missing_keys = sum(stream.length for stream in key_streams) - mask.shape[3]
            visible = 0 if mask.is_floating_point() else 1
            mask = functional.pad(mask, (0, missing_keys), value=visible)
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        exchange = AttentionExchange(denoiser.group, query_streams, key_streams)
        return exchange.run(attend, query, key, value, mask).transpose(1, 2)

    def _refusal(self, reason: str) -> InputError:
        name = type(self._module).__name__
        return InputError(f"Ulysses cannot divide a {name} that {reason}. {_REMEDY}.")
