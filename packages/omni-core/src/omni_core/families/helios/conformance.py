"""What `omni conform` runs of Helios: a tiny transformer, and a request for the checkpoint."""

from typing import Any

import torch

from omni_core.api import Request
from omni_core.testing.models import ConformanceModel, Place

_CHUNK_LATENTS = 3
_HISTORY_LATENTS = {"long": 4, "mid": 2, "short": 2}


def sample_request() -> Request:
    """Returns a request for a tiny clip."""
    options = {"width": 16, "height": 16, "num_frames": 6, "num_inference_steps": 2}
    return Request(seed=0, prompt="a red cat", options=options)


def _transformer() -> ConformanceModel:
    from omni_core.families.helios.seeded import transformer

    model = transformer(1, num_layers=1, attention_head_dim=64, rope_dim=(24, 20, 20), text_dim=16)
    lengths = [*_HISTORY_LATENTS.values(), _CHUNK_LATENTS]
    *history, chunk = torch.randn(1, 16, sum(lengths), 8, 8).split(lengths, dim=2)
    *history_positions, chunk_positions = torch.arange(sum(lengths))[None].split(lengths, dim=1)
    text = torch.randn(1, 5, 16)
    timestep = torch.tensor([500.0])

    def denoise(denoiser: Any, place: Place) -> Any:
        arguments = {"indices_hidden_states": chunk_positions}
        for term, latents, positions in zip(
            _HISTORY_LATENTS, history, history_positions, strict=True
        ):
            arguments[f"latents_history_{term}"] = place(latents)
            arguments[f"indices_latents_history_{term}"] = positions
        return denoiser(place(chunk), place(timestep), place(text), **arguments).sample

    return ConformanceModel(model=model, run=denoise, operators={"attention", "rope"})


CONFORMANCE_MODELS = {"helios": _transformer}
