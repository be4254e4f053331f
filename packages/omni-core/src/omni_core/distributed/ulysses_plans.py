"""Defines the plans that say where a transformer's tokens are split among ranks, and joined.

A family lists its plans in its `ulysses_plans` table, by class names that are spelled as
`integrations.class_names` describes. List only a model that a test compares with one rank. That
diffusers has a plan for it is not enough: those do not say how streams meet in attention, and some
are wrong.

A stream is one sequence of tokens, such as the text's or the picture's. It is named for the
argument that is cut, or else for the module whose output is.

A module is named by its path from the model, where "*" stands for every child, "-1" for the last
child, and the empty path for the model itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_core.integrations.class_names import table_name
from omni_core.internals.diffusers_models import context_parallel_plan
from omni_core.plugin.families import family_table

WHOLE = "a stream that is never cut"
"""The name, in an `AttentionCall`, of the tokens that every rank has."""


class Cut(NamedTuple):
    """Keeps only this rank's share of a tensor, as diffusers' `ContextParallelInput` does."""

    split_dim: int
    expected_dims: int | None = None
    """If it is set, a tensor with another number of dimensions stays whole."""


class Join(NamedTuple):
    """Gathers a module's output from all ranks, as diffusers' `ContextParallelOutput` does."""

    gather_dim: int


class AttentionCall(NamedTuple):
    """Names the streams that make up the queries and the keys of one attention call, in order."""

    queries: tuple[str, ...]
    keys: tuple[str, ...]


def self_attention(*streams: str) -> tuple[AttentionCall]:
    """Returns the calls of a module that attends once, among these streams laid end to end."""
    return (AttentionCall(queries=streams, keys=streams),)


@dataclass(frozen=True, kw_only=True)
class UlyssesPlan:
    """A UlyssesPlan says how one class of transformer runs on a share of its tokens."""

    attention: Mapping[str, tuple[AttentionCall, ...]]
    """By path, the calls of each attention module whose keys are spread over the ranks. Any other
    attention has all its keys on every rank."""
    processors: tuple[str, ...] = ()
    """The classes of attention processor that those modules may have, if they have processors."""
    cuts: Mapping[str, Any] = field(default_factory=dict)
    """By path: a `Cut` for each name of an argument, or for each index of an output, or a `Join`.
    An entry replaces that of the model's own plan for context parallelism, for the same path."""
    joined_stream: str = "hidden_states"
    """The stream that each `Join` gathers."""
    resizes_mask: bool = False
    """Whether the processor adds to its mask a key for each token that this rank has."""
    skip_argument: str | None = None
    """The keyword argument that, when true, makes an attention module skip its attention."""
    refused_pipelines: tuple[str, ...] = ()
    """Parts of the class names of pipelines that use the model in ways that the plan omits."""

    def all_cuts(self, model: object) -> dict[str, Any]:
        """Returns the model's own plan for context parallelism, amended by `cuts`."""
        return {**context_parallel_plan(model), **self.cuts}


def ulysses_plan_of(model: object) -> UlyssesPlan | None:
    """Returns the plan that a family lists for the model's class, if any does."""
    return family_table("ulysses_plans").get(table_name(type(model)))
