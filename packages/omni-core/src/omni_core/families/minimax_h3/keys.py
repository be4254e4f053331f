"""Declares the keys of a deploy file that only MiniMax-H3 reads."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from omni_core.plugin.errors import InputError

PARTS = ("encoder", "denoiser", "decoder")
PRECOMPUTED_ADALN_KEYS = ("minimax_h3_adaln_cache_path", "minimax_h3_ref_adaln_cache_path")


class DecoderSource(BaseModel):
    """A DecoderSource says where on Hugging Face a video decoder's file is."""

    model_config = ConfigDict(extra="forbid")

    model: str
    revision: str | None = None
    subfolder: str | None = None


class LoadedComponents(BaseModel):
    """LoadedComponents are the entries of vLLM-Omni's `model_loaded`."""

    model_config = ConfigDict(extra="forbid")

    transformer: bool = True
    vae: bool = True
    text_encoder: bool = True
    vae_encoder: bool = True

    @model_validator(mode="after")
    def _keep_denoiser_and_decoder(self) -> Self:
        if not (self.transformer and self.vae):
            raise ValueError(
                "It can leave out only the encoders. For a stage without the denoiser or the "
                "decoder, give `model_stage`"
            )
        return self


def _cache_key(description: str) -> Any:
    """Declares a key that vLLM-Omni has inside `cache_config`, where it is accepted too."""
    return Field(None, description=description, json_schema_extra={"in_cache_config": True})


class H3Keys(BaseModel):
    """H3Keys choose which of the model's parts a diffusion stage loads, and how they run."""

    model_config = ConfigDict(protected_namespaces=())

    task_type: Literal["t2va", "fl2va", "ref2va", "combined"] | None = Field(
        None, description="Which denoiser to load: for text and frames, for references, or both"
    )
    model_stage: Literal["encoder", "denoiser", "decoder"] | None = Field(
        None, description="The one part of the model that this stage runs"
    )
    model_loaded: LoadedComponents | None = Field(
        None,
        description="With `{text_encoder: false}`, the stage denoises and decodes what an encoder "
        "stage gives it",
    )
    video_vae_decoder: str | DecoderSource | None = Field(
        None, description="FastVideo's NVFP4 decoder file, to use in place of the VAE's own"
    )
    fastvideo_vsa: Literal[True] | None = Field(
        None,
        description="Refuse a model without VSA. The attention backend `FASTVIDEO_VSA` means this",
        json_schema_extra={"attention_backend": "FASTVIDEO_VSA"},
    )
    fastvideo_vsa_topk: int | None = Field(
        None,
        ge=1,
        description="How many video tiles each tile sees under VSA, in place of the trained share",
    )
    minimax_h3_adaln_cache: bool | None = _cache_key(
        "Reuse the AdaLN projections' outputs between requests, which is exact. On by default"
    )
    minimax_h3_adaln_offload: bool | None = _cache_key(
        "Keep the AdaLN projections on the host, and load each only when the cache misses"
    )
    minimax_h3_adaln_cache_path: str | None = _cache_key(
        "vLLM-Omni's file of precomputed AdaLN outputs, which is refused"
    )
    minimax_h3_ref_adaln_cache_path: str | None = _cache_key(
        "The same for the denoiser for references, which is refused too"
    )


def parts_of(values: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the parts of the model that a stage with these keys runs, in order."""
    part = values.get("model_stage")
    loaded = LoadedComponents(**values.get("model_loaded") or {})
    if loaded.text_encoder and not loaded.vae_encoder:
        raise InputError(
            "`model_loaded` turns off `vae_encoder` alone, but one stage runs both encoders. Turn "
            "off `text_encoder` too, or neither."
        )
    if loaded.text_encoder:
        return PARTS if part is None else (part,)
    if part is not None:
        raise InputError("`model_loaded` and `model_stage` both choose the parts. Give only one.")
    return ("denoiser", "decoder")
