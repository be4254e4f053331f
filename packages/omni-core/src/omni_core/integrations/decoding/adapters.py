"""Adds each sequence's LoRAs to the outputs of a language model's layers, and changes no weight."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from omni_core.api import Platform
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.weights.lora.edit import LoraEdit


class LayerEdit(NamedTuple):
    """A LayerEdit is what some LoRAs do to one linear layer."""

    weight: LoraEdit
    """It is for a matrix of [outputs, inputs], however the layer stores its own."""
    bias: Tensor | None = None

    def adapted(self, layer: Any, x: Tensor, output: Tensor) -> Tensor:
        """Returns the layer's `output` for `x`, as it is with the LoRAs. It computes in float32."""
        result = output.float()
        if self.weight.row_gains is not None:
            bias = 0 if layer.bias is None else layer.bias
            result = (result - bias) * self.weight.row_gains.to(result) + bias
        result = result + self.weight.added_output(x.float())
        return (result if self.bias is None else result + self.bias.to(result)).to(output.dtype)


@dataclass(frozen=True, eq=False)
class Adapter:
    """An Adapter is a stack of LoRAs, ready for the embedded engine to apply."""

    digest: bytes
    """It differs for other files or scales, so that they share nothing in the prefix cache."""
    edits: Mapping[nn.Module, LayerEdit]

    @property
    def nbytes(self) -> int:
        """The size of its factors."""
        return sum(edit.weight.nbytes for edit in self.edits.values())


class _Rows(NamedTuple):
    """The rows of a step that have one adapter."""

    among_tokens: Tensor
    among_logits: Tensor
    """Their places once only the tokens whose logits are wanted are left."""


class AdaptedRows:
    """AdaptedRows say which rows of one forward pass have which adapter."""

    def __init__(self, rows: Mapping[Adapter, _Rows | None], tokens: int = 0) -> None:
        """An adapter with None for its rows has all of them."""
        self._rows = rows
        self._tokens = tokens

    @classmethod
    def for_all(cls, adapter: Adapter) -> Self:
        """Returns those of a pass in which every row has this adapter."""
        return cls({adapter: None})

    @classmethod
    def of(
        cls, pieces: Sequence[SequenceChunk], adapters: Sequence[Adapter | None], platform: Platform
    ) -> Self:
        """Returns those of a step, given the adapter of each of its pieces."""
        if adapters[0] is not None and len(set(adapters)) == 1:
            return cls.for_all(adapters[0])
        places: dict[Adapter, tuple[list[int], list[int]]] = {}
        tokens = logits = 0
        for piece, adapter in zip(pieces, adapters, strict=True):
            if adapter is not None:
                among_tokens, among_logits = places.setdefault(adapter, ([], []))
                among_tokens += range(tokens, tokens + len(piece.tokens))
                among_logits += range(logits, logits + piece.is_last)
            tokens += len(piece.tokens)
            logits += piece.is_last
        rows = {
            adapter: _Rows(*(platform.upload(torch.tensor(x, dtype=torch.long)) for x in both))
            for adapter, both in places.items()
        }
        return cls(rows, tokens)

    def touch(self, layers: Sequence[nn.Module]) -> bool:
        """Returns whether any adapter changes any of these layers."""
        return any(layer in adapter.edits for adapter in self._rows for layer in layers)

    def adapted(self, layer: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        """Returns a layer's output with each row's adapter applied. `output` may be changed."""
        for adapter, rows in self._rows.items():
            edit = adapter.edits.get(layer)
            if edit is None:
                continue
            if rows is None:
                return edit.adapted(layer, x, output)
            flat_x, flat_output = x.flatten(0, -2), output.flatten(0, -2)
            index = rows.among_tokens if len(flat_x) == self._tokens else rows.among_logits
            flat_output[index] = edit.adapted(layer, flat_x[index], flat_output[index])
            output = flat_output.view(output.shape)
        return output

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Applies the adapters in the model's own forward. Other passes pay nothing for hooks."""

        def adapt(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return self.adapted(layer, inputs[0], output)

        with ExitStack() as hooks:
            for layer in {layer for adapter in self._rows for layer in adapter.edits}:
                hooks.enter_context(layer.register_forward_hook(adapt))
            yield
