"""Implements tensor parallelism: each rank holds and computes a part of each large layer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed.step_caches import refuse_caches_that_read_tokens
from omni_core.distributed.tensor_plans import (
    COLWISE,
    NORM_ACROSS_RANKS,
    ROWWISE_SPLIT_INPUT,
    IndivisibleError,
    ModelDivision,
    division_of,
)
from omni_core.integrations.fusions.layers import RmsNormLayer
from omni_core.integrations.fusions.products import mark_summed
from omni_core.integrations.operators import OperatorRunner
from omni_core.integrations.routing import ROUTING
from omni_core.mesh.dtensors import sum_partial
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.offload.structure import role_of
from omni_core.weights.parts import as_if_cut, keep_parts
from omni_core.weights.quantized.methods import format_for
from omni_core.weights.quantized.selection import ChosenLayer

_KEY = "`tensor_parallel_size`"


class _Component(NamedTuple):
    name: str
    model: nn.Module
    division: ModelDivision


class TensorParallelism:
    """TensorParallelism is one rank's division of a pipeline's denoisers and text encoders.

    With one rank it divides nothing.
    """

    def __init__(self, components: Mapping[str, nn.Module], ranks: int, rank: int = 0) -> None:
        """Takes whole models, which need no weights, and refuses any denoiser that it cannot cut.

        A text encoder that cannot be divided stays whole, unless there is nothing else to divide.
        """
        self._ranks = ranks
        self._divided: list[_Component] = []
        self._kept_whole: dict[str, IndivisibleError] = {}
        """By the name of a text encoder, why it stays whole."""
        if ranks == 1:
            return
        for model, name in {model: name for name, model in components.items()}.items():
            role = role_of(name, model)
            if role not in ("dit", "text_encoder"):
                continue
            try:
                self._divided.append(_Component(name, model, division_of(model, rank, ranks)))
            except IndivisibleError as reason:
                if role == "dit":
                    message = f"{_refusal(name, reason)} To save memory, try `use_hsdp`."
                    raise InputError(message) from None
                self._kept_whole[name] = reason.with_traceback(None)
        if self._divided:
            return
        if self._kept_whole:
            raise InputError(" ".join(_refusal(*each) for each in self._kept_whole.items()))
        raise InputError(
            f"This model or stage has no denoiser or text encoder for {_KEY} to divide. Leave it "
            "out, or give it only to the stages that have one (--stage-overrides)."
        )

    @property
    def names(self) -> list[str]:
        """The names of the components that it divides."""
        return [component.name for component in self._divided]

    def describe(self) -> list[str]:
        """Returns a line for each denoiser and text encoder, for `explain` and `omni plan`."""
        lines = [
            f"{name}: {len(division.styles)} layers divided among {self._ranks} tensor ranks"
            for name, _, division in self._divided
        ]
        for name, reason in self._kept_whole.items():
            lines.append(f"{name}: whole on each tensor rank, since {reason}")
        return lines

    def check_quantization(self, chosen: Sequence[ChosenLayer]) -> None:
        """Refuses to quantize a layer on load if its part would not fit the format."""
        parts = {model: division.parts for _, model, division in self._divided}
        for layer in chosen:
            part = parts.get(layer.model, {}).get(f"{layer.name}.weight")
            if part is not None and format_for(layer.method, part.shape[1]) is None:
                raise InputError(
                    f"{_KEY} leaves each rank {part.shape[1]} inputs of {layer.name} in "
                    f"{layer.component}, which {layer.method} cannot store. Choose another size or "
                    "method, or list the layer in `ignored_layers`."
                )

    @contextmanager
    def as_if_cut(self) -> Iterator[None]:
        """Gives the models a rank's sizes for a while, so that a plan counts those."""
        with ExitStack() as stack:
            for _, model, division in self._divided:
                stack.enter_context(as_if_cut(model, division.parts))
            yield

    def cut(self, to_file: bool) -> None:
        """Keeps only this rank's parts of the weights. It comes before their quantization."""
        for _, model, division in self._divided:
            keep_parts(model, division.parts, to_file)
            for path, divisor in division.divisors.items():
                owner_path, _, name = path.rpartition(".")
                owner = model.get_submodule(owner_path)
                setattr(owner, name, getattr(owner, name) // divisor)

    def connect(self, group: RankGroup) -> None:
        """Makes the cut models, which must be routed by now, sum their partial results."""
        for _, model, division in self._divided:
            for path, style in division.styles.items():
                layer = model.get_submodule(path)
                if style == NORM_ACROSS_RANKS:
                    _DividedRmsNorm.replace_patch(layer, model, group)
                elif style != COLWISE:
                    # No fusion bypasses a layer that has a hook, so none can skip the sum.
                    layer.register_forward_hook(partial(_sum_output, group))
                    mark_summed(layer)
                if style == ROWWISE_SPLIT_INPUT:
                    layer.register_forward_pre_hook(partial(_split_input, group))


def check(
    parallel: Parallel,
    settings: Settings,
    pipeline_class: type,
    components: Mapping[str, nn.Module],
) -> None:
    """Refuses settings that cannot go with it. `TensorParallelism` itself refuses models."""
    refuse_caches_that_read_tokens(settings, _KEY)


def _refusal(name: str, reason: IndivisibleError) -> str:
    return f"{_KEY} cannot divide {name}, since {reason}. {reason.remedy}."


def _sum_output(group: RankGroup, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    return sum_partial(group, output)


def _split_input(group: RankGroup, layer: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].chunk(group.size, dim=-1)[group.rank].contiguous()


class _DividedRmsNorm(RmsNormLayer):
    """Normalizes this rank's channels by the mean square of all ranks' channels."""

    _group: RankGroup

    @classmethod
    def replace_patch(cls, norm: Any, model: nn.Module, group: RankGroup) -> None:
        norm.normalized_shape = tuple(norm.weight.shape)
        vars(norm).pop("forward", None)
        patch = cls(norm, "", vars(model)[ROUTING])
        patch._group = group
        patch.install()

    def is_served(self, ops: OperatorRunner, x: Tensor) -> bool:
        return False  # A kernel would see only this rank's channels.

    def stock(self, x: Tensor) -> Tensor:
        norm, wide = self.module, x.float()
        total = sum_partial(self._group, wide.square().mean(dim=-1, keepdim=True))
        normalized: Tensor = wide * (total / self._group.size + norm.eps).rsqrt() * norm.weight
        return normalized.to(x.dtype)
