"""Says which step caches can skip the blocks of Wan's transformers."""

from typing import Any

from omni_core.integrations.step_cache.traits import SeaCacheSupport, StepCacheTraits


def _is_text_to_video(model: Any) -> bool:
    """Returns False for a model that takes an input picture, which comes as further channels."""
    return bool(model.config.in_channels == model.config.out_channels)


STEP_CACHES = {
    "WanTransformer3DModel": StepCacheTraits(
        sea_cache=SeaCacheSupport(
            title="Wan's text-to-video models",
            pipelines=("WanPipeline",),
            accepts=_is_text_to_video,
        )
    ),
    "WanVACETransformer3DModel": StepCacheTraits(between_blocks=("vace_blocks",)),
    "WanAnimateTransformer3DModel": StepCacheTraits(between_blocks=("face_adapter",)),
}
