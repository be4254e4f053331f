"""Turns token states into vectors, as sentence-transformers' Pooling, Dense and Normalize do."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import InputError
from omni_core.checkpoints.sentence_model import DenseConfig, PoolingMode


class VectorHead(nn.Module):
    """A VectorHead pools each text's states, and applies the model's later layers, in float32."""

    def __init__(
        self, modes: Sequence[PoolingMode], layers: Sequence[nn.Module], dimensions: int
    ) -> None:
        super().__init__()
        self.modes = modes
        self.layers = nn.Sequential(*layers)
        self.dimensions = dimensions
        self.normalizes = bool(layers) and isinstance(layers[-1], UnitLength)

    def pool(self, states: Tensor, keep: Tensor) -> Tensor:
        """Pools [texts, tokens, width] over the tokens that `keep` marks: one run in each text."""
        states = states.float()
        return torch.cat([_pool(mode, states, keep) for mode in self.modes], dim=1)


class DenseLayer(nn.Module):
    """A DenseLayer has the weights of a Dense module, under the names that they are saved by."""

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        self.linear = nn.Linear(config.in_features, config.out_features, config.bias)
        self.activation_function = _activation(config.activation_function)
        self.residual: nn.Module | None = None
        if config.use_residual and config.in_features == config.out_features:
            self.residual = nn.Identity()
        elif config.use_residual:
            self.residual = nn.Linear(config.in_features, config.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.activation_function(self.linear(x))
        return output if self.residual is None else output + self.residual(x)


class UnitLength(nn.Module):
    """UnitLength scales each vector to a length of 1."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=1)


def _pool(mode: PoolingMode, states: Tensor, keep: Tensor) -> Tensor:
    if mode == "max":
        return states.masked_fill(~keep[..., None], -torch.inf).amax(1)
    places = torch.arange(1, keep.shape[1] + 1, device=keep.device)
    if mode in ("cls", "lasttoken"):
        ranks = keep * places if mode == "lasttoken" else keep.int()  # A tie goes to the first.
        return states[torch.arange(len(states), device=keep.device), ranks.argmax(1)]
    weights = (keep * places if mode == "weightedmean" else keep).float()
    total = weights.sum(1, keepdim=True)
    weights /= total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    return (weights[:, None] @ states)[:, 0]


def _activation(name: str) -> nn.Module:
    """Returns one of torch's activations. A name in a model's file must import nothing else."""
    package, _, class_name = name.rpartition(".")
    is_known = class_name == "Identity" or class_name in nn.modules.activation.__all__
    if not (package.startswith("torch.nn") and is_known):
        raise InputError(
            f"A Dense module's `activation_function` is {name!r:.200}, and omni applies only "
            "torch.nn's. Choose another model, or run this one with sentence-transformers."
        )
    activation: nn.Module = getattr(nn, class_name)()
    return activation
