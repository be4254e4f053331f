"""The model: a small network that maps a point and a style to a colour."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from omni_core.api import KernelSelector, RmsNormalization

STYLE_SIZE = 4
"""How many numbers describe a picture's style."""


class SwirlModel(nn.Module):
    """Colours each point of the plane by itself, so a picture can be painted a band at a time."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.config = {"model_type": "swirl", "width": width, "depth": depth}
        self.embed = nn.Linear(2 + STYLE_SIZE, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.to_colour = nn.Linear(width, 3)

    def forward(self, points: Tensor, style: Tensor, kernels: KernelSelector) -> Tensor:
        """Takes points as [rows, columns, 2], and returns their colours from 0 to 1."""
        x = self.embed(torch.cat([points, style.expand(*points.shape[:2], -1)], dim=-1))
        for layer in self.layers:
            # The backend's own kernel runs this, if it has one.
            x = kernels.apply(RmsNormalization(input=x, epsilon=1e-6, dtype=x.dtype))
            x = torch.sin(3 * layer(x))
        return torch.sigmoid(4 * self.to_colour(x))


def save_model(model: SwirlModel, folder: Path) -> None:
    """Writes a checkpoint: the config.json by which omni recognizes it, and the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config))
    save_file(model.state_dict(), folder / "model.safetensors")


def load_model(folder: Path) -> SwirlModel:
    """Reads a checkpoint that `save_model` wrote."""
    config = json.loads((folder / "config.json").read_text())
    model = SwirlModel(config["width"], config["depth"])
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model
