"""Declares the keys with which vLLM-Omni's deploy files describe Pi0.5."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from omni_core.options.action import MAX_CAMERAS


class PolicyConfig(BaseModel):
    """A PolicyConfig is the value of `model_config`. Most of it restates the checkpoint."""

    model_config = ConfigDict(extra="forbid")

    # These are honoured.
    num_inference_steps: int | None = Field(None, ge=1, le=10_000)
    tokenizer_max_length: int | None = Field(None, ge=1, le=10_000)
    image_feature_keys: list[str] | None = Field(None, max_length=MAX_CAMERAS)
    max_cameras: int | None = Field(None, ge=1, le=MAX_CAMERAS)

    # The weights were trained for one value of each of these, which the stage checks.
    chunk_size: int | None = None
    n_action_steps: int | None = None
    max_action_dim: int | None = None
    max_state_dim: int | None = None
    image_resolution: list[int] | None = None
    paligemma_variant: Literal["gemma_2b"] | None = None
    action_expert_variant: Literal["gemma_300m"] | None = None
    state_num_bins: Literal[256] | None = None
    use_relative_actions: bool | None = None

    # These cannot change a result. The last two are for OpenPI's protocol, which omni lacks.
    relative_exclude_joints: list[str] | None = None
    image_key_map: dict[str, str] | None = None
    policy_server_config: dict[str, Any] | None = None

    @field_validator("use_relative_actions")
    @classmethod
    def _refuse_relative_actions(cls, is_relative: bool | None) -> bool | None:
        if is_relative:
            raise ValueError(
                "omni gives only absolute actions. Use a checkpoint that was trained on those, "
                "and remove `use_relative_actions`"
            )
        return is_relative


class Pi05Keys(BaseModel):
    """Pi05Keys are the keys of an action stage that runs Pi0.5."""

    model_config = ConfigDict(protected_namespaces=())

    model_class_name: Literal["Pi05Pipeline"] | None = Field(
        None, description="vLLM-Omni's name for the model's pipeline"
    )
    policy_config: PolicyConfig | None = Field(
        None, alias="model_config", description="vLLM-Omni's description of the policy"
    )
