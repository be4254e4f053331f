"""Finds the stages that a model's name selects, in a deployment that has several models.

Every `pools` here is in running order: a stage comes after the stages that it reads.
"""

from collections.abc import Collection, Mapping

from omni_core.runtime.pool import Pool


def stages_by_name(pools: Mapping[int, Pool]) -> dict[str, set[int]]:
    """For each model's name: its stages, the stages that feed them, and those that they feed.

    It is empty if all the stages lead to one final stage, since they then act as one model. A final
    stage that no model's name singles out, as when one checkpoint is loaded twice, is named
    `MODEL@STAGE_ID`.
    """
    read = {source for pool in pools.values() for source in pool.config.inputs}
    finals = pools.keys() - read
    if len(finals) == 1:
        return {}
    named: dict[str, set[int]] = {}
    for stage_id, pool in pools.items():
        if pool.config.model:
            related = upstream_of(pools, {stage_id}) | _downstream_of(pools, {stage_id})
            named.setdefault(pool.config.model, set()).update(related)
    for stage_id in sorted(finals):
        if not any(stage_ids & finals == {stage_id} for stage_ids in named.values()):
            config = pools[stage_id].config
            named[f"{config.model or config.kind}@{stage_id}"] = upstream_of(pools, {stage_id})
    return named


def upstream_of(pools: Mapping[int, Pool], stage_ids: Collection[int]) -> set[int]:
    """These stages, and those among `pools` that feed them, directly or not."""
    found = set(stage_ids)
    for stage_id in reversed(list(pools)):
        if stage_id in found:
            found.update(source for source in pools[stage_id].config.inputs if source in pools)
    return found


def _downstream_of(pools: Mapping[int, Pool], stage_ids: Collection[int]) -> set[int]:
    found = set(stage_ids)
    for stage_id, pool in pools.items():
        if not found.isdisjoint(pool.config.inputs):
            found.add(stage_id)
    return found
