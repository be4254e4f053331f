"""Declares the keys of a deploy file that only MiniMax-H3 reads."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class H3Keys(BaseModel):
    """H3Keys choose which of the model's parts a diffusion stage loads."""

    model_config = ConfigDict(protected_namespaces=())

    task_type: Literal["t2va", "fl2va", "ref2va", "combined"] | None = Field(
        None, description="Which denoiser to load: for text and frames, for references, or both"
    )
    model_stage: Literal["encoder", "denoiser", "decoder"] | None = Field(
        None, description="The one part of the model that this stage runs"
    )
