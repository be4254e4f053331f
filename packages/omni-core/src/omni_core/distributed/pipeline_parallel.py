"""Pipeline parallelism: each rank holds and runs one run of each denoiser's blocks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from omni_core.api import InputError, OmniError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed.remote_block_output import Courier, Layout, RemoteBlockOutput, fetched
from omni_core.mesh.outcomes import Failure
from omni_core.mesh.serialization import encode
from omni_core.mesh.world import Mesh
from omni_core.weights.offload.gate import Gate
from omni_core.weights.offload.structure import blocks_of, private_parameters, role_of, runs_of
from omni_core.weights.offload.weight import weight_of

_KEY = "`pipeline_parallel_size`"
_PLAIN = (Tensor, torch.Size, int, float, str, type(None))


def check(
    parallel: Parallel, settings: Settings, pipeline_class: type, parts: Mapping[str, nn.Module]
) -> None:
    if not (denoisers := _denoisers(parts)):
        raise InputError(
            f"This model or stage has no denoiser for {_KEY} to divide. Leave it out, or give it "
            "only to the stage that has one (--stage-overrides)."
        )
    if settings.cache is not None:
        raise InputError(
            f"{_KEY} cannot be combined with a step cache, which reads blocks that another rank "
            "holds. Leave one of them out."
        )
    for model, name in denoisers.items():
        if (count := len(blocks_of(model))) < parallel.pipeline:
            remedy = f"Use at most {count}" if count > 1 else "Leave it out"
            raise InputError(
                f"{_KEY} is {parallel.pipeline}, and {name} has {count} blocks. {remedy}."
            )
        if any(
            type(p) is not nn.Parameter or not p.is_floating_point() for p in model.parameters()
        ):
            raise InputError(f"{_KEY} cannot divide the quantized weights of {name}. Leave it out.")


def install(pipeline: object, parts: Mapping[str, nn.Module], ranks: Mesh) -> None:
    courier, private = Courier(ranks.pipeline), private_parameters(parts)
    for model in _denoisers(parts):
        for owner, run in enumerate(runs_of(blocks_of(model), ranks.pipeline.size)):
            for block in run:
                Gate.of(block).relay = partial(_relay, courier, owner)
                for parameter in private(block) if owner != ranks.pipeline.rank else ():
                    weight_of(parameter).give_up()


def _denoisers(parts: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    return {part: name for name, part in parts.items() if role_of(name, part) == "dit"}


class _Report(NamedTuple):
    """What the owner tells the others of one call."""

    output: Any
    """With a number in place of each leaf."""
    leaves: list[Any]
    """With a layout in place of each tensor."""
    written: list[int]
    """The arguments that it changed in place."""


def _relay(courier: Courier, owner: int, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    team = courier.team
    given, form = tree_flatten((args, kwargs))
    is_common = [not isinstance(x, RemoteBlockOutput) or x.owner != owner for x in given]
    given = [fetched(x) if common else x.value for x, common in zip(given, is_common, strict=True)]
    if team.rank == owner:
        try:
            courier.is_alone = True
            made, report = _run(run, given, form)
            encode(report)  # If it cannot be sent, the others must be told that instead.
        except Exception as error:
            team.told_by(owner, Failure.of(error))
            raise
        finally:
            courier.is_alone = False
        team.told_by(owner, report)
    else:
        told: Any = team.told_by(owner, None)
        if isinstance(told, Failure):
            raise told.error()
        report = told
        made = [None] * len(report.leaves)
    for x in (given[index] for index in report.written if is_common[index]):
        x.copy_(courier.send(x, Layout.of(x), owner))
    leaves = [
        RemoteBlockOutput.of(courier, owner, leaf, value) if isinstance(leaf, Layout) else leaf
        for leaf, value in zip(report.leaves, made, strict=True)
    ]
    return tree_unflatten(leaves, tree_flatten(report.output)[1])


def _run(run: Callable[..., Any], given: list[Any], form: Any) -> tuple[list[Any], _Report]:
    args, kwargs = tree_unflatten(given, form)
    versions = list(map(_version, given))
    made, shape = tree_flatten(run(*args, **kwargs))
    is_same = list(map(id, tree_leaves((args, kwargs)))) == list(map(id, given))
    if not is_same or not all(isinstance(leaf, _PLAIN) for leaf in made):
        raise OmniError(
            "A block changes a list that it is given, or returns an object that cannot pass "
            f"between ranks. Leave {_KEY} out for this model."
        )
    return made, _Report(
        tree_unflatten(range(len(made)), shape),
        [Layout.of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in made],
        [index for index, x in enumerate(given) if _version(x) != versions[index]],
    )


def _version(x: object) -> int:
    return x._version if isinstance(x, Tensor) and not x.is_inference() else 0
