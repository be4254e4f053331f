"""Finds the stages that a model's name selects, in a deployment that has several models.

Every `pools` here is in running order: a stage comes after the stages that it reads.
"""

from collections.abc import Collection, Mapping

from omni_core.runtime.pool import Pool


def stages_by_name(pools: Mapping[int, Pool]) -> dict[str, set[int]]:
    """Returns, by model name, its stages, the stages that feed them, and those that they feed.

    It is empty if all the stages lead to one final stage, since they then act as one model. A final
    stage that no model's name singles out, as when one checkpoint is loaded twice, is named
    `MODEL@STAGE_ID`.
    """
    sources = {source for pool in pools.values() for source in pool.config.inputs}
    finals = pools.keys() - sources
    if len(finals) == 1:
        return {}
    by_name: dict[str, set[int]] = {}
    for stage_id, pool in pools.items():
        if pool.config.model:
            related = upstream_of(pools, {stage_id}) | _downstream_of(pools, {stage_id})
            by_name.setdefault(pool.config.model, set()).update(related)
    for stage_id in sorted(finals):
        if not any(stage_ids & finals == {stage_id} for stage_ids in by_name.values()):
            config = pools[stage_id].config
            by_name[f"{config.model or config.kind}@{stage_id}"] = upstream_of(pools, {stage_id})
    return by_name


def upstream_of(pools: Mapping[int, Pool], stage_ids: Collection[int]) -> set[int]:
    """Returns these stages, and those among `pools` that feed them, directly or not."""
    reached = set(stage_ids)
    for stage_id in reversed(list(pools)):
        if stage_id in reached:
            reached.update(source for source in pools[stage_id].config.inputs if source in pools)
    return reached


def _downstream_of(pools: Mapping[int, Pool], stage_ids: Collection[int]) -> set[int]:
    reached = set(stage_ids)
    for stage_id, pool in pools.items():
        if not reached.isdisjoint(pool.config.inputs):
            reached.add(stage_id)
    return reached
