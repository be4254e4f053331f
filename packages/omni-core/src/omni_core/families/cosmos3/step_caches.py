"""Says which step caches can skip the blocks of Cosmos3's transformer."""

from omni_core.integrations.step_cache.traits import SeaCacheSupport, StepCacheTraits

STEP_CACHES = {
    "Cosmos3OmniTransformer": StepCacheTraits(
        sea_cache=SeaCacheSupport(title="Cosmos 3", pipelines=("Cosmos3OmniPipeline",))
    ),
}
