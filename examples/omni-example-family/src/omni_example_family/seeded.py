"""What `omni conform --family swirl` runs: a tiny checkpoint, and a small request for it.

Swirl needs no training, so this checkpoint is also a real one. To save it, run
`python -m omni_example_family.seeded FOLDER`.
"""

import sys
from pathlib import Path

import torch

from omni_core.api import Request
from omni_example_family.model import SwirlModel, save_model


def save_checkpoint(folder: Path) -> None:
    """Saves a model whose weights are the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_model(SwirlModel(width=32, depth=3), folder)


def sample_request() -> Request:
    """Returns a request that takes more than one step, so that it can be cancelled midway."""
    return Request(seed=0, options={"width": 24, "height": 80})


if __name__ == "__main__":
    save_checkpoint(Path(sys.argv[1]))
