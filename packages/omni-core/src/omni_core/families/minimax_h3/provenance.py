"""Records how MiniMax-H3 made a clip, and hands that from part to part among their tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from omni_core.api import Provenance, Request
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.minimax_h3.options import OPTIONS_BY_PART
from omni_core.mesh import serialization
from omni_core.stages.diffusion.provenance import provenance_of

_SAMPLERS = {"euler": "Euler", "heun": "Heun"}


def clip_provenance(
    pipeline: Any, config: StageConfig, request: Request, seed: int, steps: int
) -> Provenance:
    """Returns the denoiser's record of one clip, which is the same however the model is split."""
    options: dict[str, Any] = {
        name: value
        for name, value in request.options.items()
        if name in OPTIONS_BY_PART["denoiser"]
    }
    provenance = provenance_of(
        pipeline,
        {"num_inference_steps": steps},
        replace(request, options=options),
        seed=seed,
        steps_run=steps,
        model=config.model or "",
        settings=config.settings,
    )
    sampler = options.get("sampler") or "euler"
    return replace(provenance, sampler=_SAMPLERS.get(sampler, sampler))


def packed(value: object) -> torch.Tensor:
    """Returns a prompt or a record as bytes, since only tensors go from one part to the next."""
    message, _ = serialization.encode(value)
    return torch.frombuffer(bytearray(message), dtype=torch.uint8)


def unpacked(tensors: Mapping[str, torch.Tensor], name: str) -> Any:
    """Returns the value that was `packed` under a name."""
    return serialization.decode(serialization.tensor_bytes(tensors[name]).tobytes())
