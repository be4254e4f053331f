"""Implements pipeline parallelism: each rank holds and runs a range of each denoiser's blocks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_core.api import InputError, OmniError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed.remote_block_output import (
    ActivationChannel,
    ActivationLayout,
    RemoteBlockOutput,
    fetch_remote,
)
from omni_core.internals.torch_pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from omni_core.internals.torch_tensors import write_count
from omni_core.mesh.outcomes import Failure
from omni_core.mesh.serialization import encode
from omni_core.mesh.world import Mesh
from omni_core.weights.offload.gate import Gate
from omni_core.weights.offload.structure import blocks_of, private_parameters, role_of, split_blocks
from omni_core.weights.offload.weight import weight_of
from omni_core.weights.quantized.layers import QuantizedLayer

_KEY = "`pipeline_parallel_size`"
_SENDABLE = (Tensor, torch.Size, int, float, str, type(None))


def check(
    parallel: Parallel,
    settings: Settings,
    pipeline_class: type,
    components: Mapping[str, nn.Module],
) -> None:
    """Refuses a pipeline whose blocks cannot be divided among the ranks, with these settings."""
    denoisers = _denoiser_names(components)
    if not denoisers:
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
        count = len(blocks_of(model))
        if count < parallel.pipeline:
            remedy = f"Use at most {count}" if count > 1 else "Leave it out"
            raise InputError(
                f"{_KEY} is {parallel.pipeline}, and {name} has {count} blocks. {remedy}."
            )
        if any(map(is_quantized_by_library, model.modules())):
            raise InputError(
                f"{_KEY} cannot divide the quantized weights of {name}, which another library "
                "holds. Leave it out, or use `quantization` on a float checkpoint."
            )


def install(pipeline: object, components: Mapping[str, nn.Module], mesh: Mesh) -> None:
    """Gives each block to one rank, and frees its weights on the others."""
    group = mesh.pipeline
    channel = ActivationChannel(group)
    parameters_only_in = private_parameters(components)
    for model in _denoiser_names(components):
        for owner, blocks in enumerate(split_blocks(blocks_of(model), group.size)):
            for block in blocks:
                Gate.of(block).relay = partial(_call_block, channel, owner)
                if owner != group.rank:
                    for parameter in parameters_only_in(block):
                        weight_of(parameter).leave_to_other_rank()


def _denoiser_names(components: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    return {model: name for name, model in components.items() if role_of(name, model) == "dit"}


def is_quantized_by_library(layer: nn.Module) -> bool:
    """Returns whether a layer's own weights are in a form that only another library can read."""
    return not isinstance(layer, QuantizedLayer) and any(
        type(parameter) is not nn.Parameter or not parameter.is_floating_point()
        for parameter in layer.parameters(recurse=False)
    )


class _BlockReport(NamedTuple):
    """What the rank that owns a block tells the others about one call of it."""

    output_structure: Any
    """The block's output with a number in place of each leaf, which shows how they are nested."""
    output_leaves: list[Any]
    """The leaves of that output, with a layout in place of each tensor."""
    written_inputs: list[int]
    """The indices of the leaves of its arguments that it changed in place."""


def _call_block(
    channel: ActivationChannel, owner: int, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs a block on the rank that owns it. On every rank, it returns stand-ins for the output."""
    leaves, structure = tree_flatten((args, kwargs))
    # The outputs of this owner's earlier blocks stay with it. Every rank gets all other inputs.
    stays_on_owner = [isinstance(x, RemoteBlockOutput) and x.owner == owner for x in leaves]
    inputs = [
        leaf.value if stays else fetch_remote(leaf)
        for leaf, stays in zip(leaves, stays_on_owner, strict=True)
    ]
    if channel.group.rank == owner:
        outputs, report = _run_and_report(channel, forward, inputs, structure)
    else:
        report = _await_report(channel, owner)
        outputs = [None] * len(report.output_leaves)

    for index in report.written_inputs:
        if not stays_on_owner[index]:  # The other ranks' copies are now out of date.
            written = inputs[index]
            written.copy_(channel.broadcast(written, ActivationLayout.of(written), owner))
    stand_ins = [
        RemoteBlockOutput.of(channel, owner, leaf, value)
        if isinstance(leaf, ActivationLayout)
        else leaf
        for leaf, value in zip(report.output_leaves, outputs, strict=True)
    ]
    _, output_structure = tree_flatten(report.output_structure)
    return tree_unflatten(stand_ins, output_structure)


def _run_and_report(
    channel: ActivationChannel, forward: Callable[..., Any], inputs: list[Any], structure: TreeSpec
) -> tuple[list[Any], _BlockReport]:
    """Runs this rank's block, and tells the other ranks what it returned, or how it failed."""
    group = channel.group
    try:
        channel.is_running_block = True
        outputs, report = _run_block(forward, inputs, structure)
        encode(report)  # If it cannot be sent, the others must be told that instead.
    except Exception as error:
        group.broadcast_value(group.rank, Failure.of(error))
        raise
    finally:
        channel.is_running_block = False
    group.broadcast_value(group.rank, report)
    return outputs, report


def _await_report(channel: ActivationChannel, owner: int) -> _BlockReport:
    """Waits for another rank's block to end, and raises its error if it failed."""
    message: Any = channel.group.broadcast_value(owner, None)
    if isinstance(message, Failure):
        raise message.error()
    report: _BlockReport = message
    return report


def _run_block(
    forward: Callable[..., Any], inputs: list[Any], structure: TreeSpec
) -> tuple[list[Any], _BlockReport]:
    """Calls a block on flattened arguments, and returns its output's leaves with their report."""
    args, kwargs = tree_unflatten(inputs, structure)
    writes_before = {
        index: write_count(x) for index, x in enumerate(inputs) if isinstance(x, Tensor)
    }
    outputs, output_structure = tree_flatten(forward(*args, **kwargs))
    arguments_are_intact = list(map(id, tree_leaves((args, kwargs)))) == list(map(id, inputs))
    if not arguments_are_intact or not all(isinstance(leaf, _SENDABLE) for leaf in outputs):
        raise OmniError(
            "A block changes a list that it is given, or returns an object that cannot pass "
            f"between ranks. Leave {_KEY} out for this model."
        )
    return outputs, _BlockReport(
        output_structure=tree_unflatten(range(len(outputs)), output_structure),
        output_leaves=[ActivationLayout.of(x) if isinstance(x, Tensor) else x for x in outputs],
        written_inputs=[
            index for index, writes in writes_before.items() if write_count(inputs[index]) != writes
        ],
    )
