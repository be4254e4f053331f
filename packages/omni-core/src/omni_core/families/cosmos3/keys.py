"""Declares the keys with which vLLM-Omni's deploy files describe Cosmos3."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Cosmos3Config(BaseModel):
    """A Cosmos3Config is the value of `model_config`."""

    model_config = ConfigDict(extra="forbid")

    guardrails: bool | None = Field(
        None, description="Whether the makers' guardrail runs. By default, the checkpoint decides"
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_policy(cls, values: Any) -> Any:
        if isinstance(values, dict) and "policy_server_config" in values:
            raise ValueError(
                "`policy_server_config` is for Cosmos3's robot policy, which omni does not run. "
                "Remove it to make video, or use Pi0.5 for actions"
            )
        return values


class Cosmos3Keys(BaseModel):
    """Cosmos3Keys are the keys of a diffusion stage that runs Cosmos3."""

    model_config = ConfigDict(protected_namespaces=())

    model_class_name: Literal["Cosmos3OmniDiffusersPipeline", "Cosmos3OmniPipeline"] | None = Field(
        None, description="vLLM-Omni's name for the model's pipeline"
    )
    cosmos3_config: Cosmos3Config | None = Field(
        None, alias="model_config", description="Whether the guardrail runs, as `guardrails`"
    )
