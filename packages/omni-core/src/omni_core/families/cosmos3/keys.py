"""Declares the keys with which vLLM-Omni's deploy files describe Cosmos3."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

_PIPELINE_NAMES = ("Cosmos3OmniDiffusersPipeline", "Cosmos3OmniPipeline")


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

    model_class_name: str | None = Field(
        None, description="vLLM-Omni's name for the model's pipeline"
    )
    cosmos3_config: Cosmos3Config | None = Field(
        None, alias="model_config", description="Whether the guardrail runs, as `guardrails`"
    )

    @field_validator("model_class_name")
    @classmethod
    def _refuse_other_pipelines(cls, name: str | None) -> str | None:
        if name is not None and name not in _PIPELINE_NAMES:
            raise ValueError(
                f"On a diffusion stage it can only be {_PIPELINE_NAMES[0]}. omni reads the "
                "pipeline's class from the model's files, so remove it"
            )
        return name
