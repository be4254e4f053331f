"""Defines the plans that say how a pipeline calls its denoiser for the two branches of guidance.

A family lists its plans in its `cfg_plans` table. Each key is a regular expression for whole class
names, which are spelled as `integrations.class_names` describes. Pipelines are listed because their
calls do not say enough: some, such as PAG's, double the batch and then mix its halves in attention.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from omni_core.integrations.class_names import table_name
from omni_core.plugin.families import family_table


@dataclass(frozen=True, kw_only=True)
class CfgPlan:
    """A CfgPlan describes guidance as one call on a doubled batch, as two calls, or as both."""

    title: str
    """Names these pipelines in the message that refuses any other."""
    batched_arguments: tuple[str, ...] = ()
    """For one call on a doubled batch: the arguments with a row for each sample, latents first."""
    batches_are_lists: bool = False
    """Whether those arguments may be lists, with an item for each sample."""
    outputs_like: tuple[str, ...] = ()
    """For two calls: the arguments that hold the latents, in the order in which the denoiser
    returns its predictions for them. A prediction has its latents' structure, dtype and device."""
    deferred_operations: tuple[str, ...] = ("__getitem__",)
    """For two calls: the names of the torch functions that the pipeline applies to the first result
    before it makes the second call. These are put off, and any other waits for the result. A
    scheduler's step must use at least one other."""


def cfg_plan_of(pipeline_class: type) -> CfgPlan | None:
    """Returns the plan that a family lists for this pipeline, if any does."""
    plans: Mapping[str, CfgPlan] = family_table("cfg_plans")
    for pattern, plan in plans.items():
        if re.fullmatch(pattern, table_name(pipeline_class)):
            return plan
    return None
