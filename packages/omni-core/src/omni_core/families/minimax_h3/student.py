"""Describes how a distilled student of MiniMax-H3 must be run, and reads that from a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from omni_core.api import InputError
from omni_core.checkpoints.repository import Repository
from omni_core.families.minimax_h3.layout import STUDENT
from omni_core.families.minimax_h3.vsa import Sparsity

BASE_SHIFTS = {"flow_shift": 12.0, "audio_flow_shift": 3.0}
"""The base model's timestep shifts, by the option that sets each."""
_SPARSE_BACKEND = "VIDEO_SPARSE_ATTN_H3"
_TIMESTEPS = 1000


@dataclass(frozen=True, kw_only=True)
class Student:
    """A Student is the schedule and the attention for which a FastH3 was trained."""

    positions: tuple[float, ...]
    """The noise level at which each step starts, before it is shifted."""
    shifts: Mapping[str, float]
    sparsity: Sparsity | None = None
    """None if its attention is dense."""

    @property
    def steps(self) -> int:
        """How many passes of the denoiser it takes."""
        return len(self.positions)

    def sigmas(self, option: str) -> list[float]:
        """Returns the noise levels down to zero, under the shift that this option names."""
        shift = self.shifts[option]
        return [shift * level / (1 + (shift - 1) * level) for level in (*self.positions, 0.0)]


def _falling(timesteps: list[int]) -> list[int]:
    if any(later >= earlier for earlier, later in pairwise(timesteps)):
        raise ValueError("they must fall")
    return timesteps


_Timesteps = Annotated[list[Annotated[int, Field(gt=0, le=_TIMESTEPS)]], AfterValidator(_falling)]
_Shift = Annotated[float, Field(gt=0)]


class _InferenceFile(BaseModel):
    """The keys of fastvideo_inference.json that affect the result."""

    model_config = ConfigDict(allow_inf_nan=False)

    schema_version: Literal["fasth3-inference-contract-v1"]
    task: Literal["t2av"] = "t2av"
    guidance_scale: float = Field(1, ge=1, le=1)
    dmd_denoising_steps: _Timesteps = Field(min_length=1)
    video_scheduler_shift: _Shift | None = None
    audio_scheduler_shift: _Shift | None = None
    attention_backend: str | None = None
    vsa_sparsity: Annotated[float, Field(ge=0, lt=1)] | None = None
    vsa_tile_size: Literal[64, 256] | None = None


def read_student(repository: Repository, name: str) -> Student | None:
    """Returns what a whole FastH3 checkpoint says of itself, or None for any other checkpoint."""
    if not repository.has(STUDENT):
        return None
    try:
        stated = _InferenceFile.model_validate(repository.read_json(STUDENT))
    except ValidationError as error:
        first = error.errors()[0]
        raise _unsupported(name, f"`{first['loc'][0]}`: {first['msg']}") from None
    sparsity = None
    if stated.attention_backend == _SPARSE_BACKEND or stated.vsa_sparsity:
        if stated.vsa_sparsity is None or stated.vsa_tile_size is None:
            raise _unsupported(name, "VSA needs both `vsa_sparsity` and `vsa_tile_size`")
        sparsity = Sparsity(stated.vsa_sparsity, stated.vsa_tile_size)

    def shift_of(scheduler: str) -> float:
        config = repository.read_json(f"{scheduler}/scheduler_config.json")
        if not isinstance(config.get("shift"), int | float):
            raise _unsupported(name, f"neither it nor {scheduler} has a shift")
        return float(config["shift"])

    return Student(
        positions=tuple(timestep / _TIMESTEPS for timestep in stated.dmd_denoising_steps),
        shifts={
            "flow_shift": stated.video_scheduler_shift or shift_of("scheduler"),
            "audio_flow_shift": stated.audio_scheduler_shift or shift_of("audio_scheduler"),
        },
        sparsity=sparsity,
    )


def _unsupported(name: str, problem: str) -> InputError:
    return InputError(
        f"{name} is distilled, and omni cannot follow its {STUDENT} ({problem}). Use a FastH3 that "
        "makes video from text, or MiniMax-H3 itself."
    )
