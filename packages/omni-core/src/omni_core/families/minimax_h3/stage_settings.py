"""Fits a stage's settings to the parts of MiniMax-H3 that it runs, or refuses them."""

from dataclasses import replace

from omni_core.api import InputError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.families.minimax_h3.keys import PRECOMPUTED_ADALN_KEYS
from omni_core.families.minimax_h3.student import Student

_ROLES_OF_PART = {"encoder": {"text_encoder", "vae"}, "denoiser": {"dit"}, "decoder": {"vae"}}
_PART_OF_KEY = {
    "video_vae_decoder": "decoder",
    "fastvideo_vsa": "denoiser",
    "fastvideo_vsa_topk": "denoiser",
    "minimax_h3_adaln_offload": "denoiser",
}


def settings_for_parts(settings: Settings, parts: tuple[str, ...]) -> Settings:
    """Returns the settings without those that concern only the model's other parts.

    A flag or a backend's default reaches every stage, so it is left to the stages that it concerns.
    The same setting in this stage's own keys is refused.
    """
    roles: set[str] = set()
    for part in parts:
        roles |= _ROLES_OF_PART[part]
    offloaded = settings.offload.components
    unused = []
    if settings.lora and "dit" not in roles:
        unused.append("lora")
    if settings.cache and "dit" not in roles:
        unused.append("cache")
    if offloaded and roles.isdisjoint(offloaded):
        unused.append("offload")
    if "vae" not in roles and settings.was_argument("vae_tiling"):
        unused.append("vae_tiling")
    defaults = Settings()
    for name in unused:
        source = settings.sources[name]
        if source.is_for_one_stage:
            raise InputError(f"{source}: The {parts[0]} has no use for this `{name}`. Remove it.")
        settings = replace(settings, **{name: getattr(defaults, name)})
    return settings


def check_family_keys(stage: StageConfig, parts: tuple[str, ...]) -> None:
    """Refuses the family's keys that are not offered, or that concern another stage's part."""
    for key in PRECOMPUTED_ADALN_KEYS:
        if stage.values.get(key) is not None:
            raise stage.source_of(key).refusal(
                f"`{key}` is not available: omni computes the same AdaLN outputs during the first "
                "request, and keeps them. Remove it."
            )
    for key, part in _PART_OF_KEY.items():
        source = stage.source_of(key)
        if stage.values.get(key) and part not in parts and source.is_for_one_stage:
            raise source.refusal(f"The {parts[0]} has no use for `{key}`. Remove it.")


def student_for(stage: StageConfig, student: Student | None) -> Student | None:
    """Returns the student with the stage's VSA keys applied, which a dense model refuses."""
    if student and student.sparsity:
        count = stage.values.get("fastvideo_vsa_topk")
        return replace(student, sparsity=replace(student.sparsity, fixed_count=count))
    spellings = {"fastvideo_vsa": "FASTVIDEO_VSA", "fastvideo_vsa_topk": "`fastvideo_vsa_topk`"}
    for key, spelling in spellings.items():
        if stage.values.get(key):
            raise stage.source_of(key).refusal(
                f"{spelling} is only for a FastH3 that was trained with sparse attention, and this "
                "model is dense. Leave it out, or give the VSA adapter as --lora-path."
            )
    return student
