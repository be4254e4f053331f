"""Runs each of the embedded engine's steps on all ranks of a replica.

The first rank schedules and samples. The others know nothing of requests: they are told each
step's tokens and blocks, and their KV caches have the same blocks. So prefix caching, preemption
and cancellation need no message of their own.
"""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_core.config.private_log import describe_error
from omni_core.integrations.decoding.adapters import AdaptedRows
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.mesh.outcomes import OutOfStepError
from omni_core.mesh.world import Mesh
from omni_core.stages.text.inputs import StepInputs, with_inputs


class _StepMessage(NamedTuple):
    """Holds all that another rank needs for a step, but for what goes from device to device."""

    pieces: NDArray[np.int32]
    inputs: StepInputs | None
    """It comes without its tensors."""
    deepstack_layers: int


class DecoderLockstep:
    """A DecoderLockstep runs a decoder's steps, on one rank or on several at once."""

    def __init__(self, decoder: Decoder, ranks: Mesh) -> None:
        self.cause_of_death: str | None = None
        """Why the ranks can run no more steps, once that is so."""
        self._decoder = decoder
        self._ranks = ranks

    def run(
        self,
        pieces: Sequence[SequenceChunk],
        inputs: StepInputs | None,
        adapters: AdaptedRows | None = None,
    ) -> Tensor:
        """Runs a step from the first rank, and returns its logits. Only one rank takes LoRAs."""
        if self._ranks.control.size == 1:
            return self._compute(pieces, inputs, adapters)
        assert adapters is None
        if self.cause_of_death:
            raise OutOfStepError(self.cause_of_death)
        try:
            self._send(pieces, inputs)
            return self._compute(pieces, inputs)
        except BaseException as error:
            self._die(error)
            raise OutOfStepError(self.cause_of_death) from error

    @torch.no_grad()
    def follow(self, stepping: threading.Lock) -> None:
        """Runs whatever the first rank runs, until that stops. It holds `stepping` in each step."""
        try:
            while step := self._receive():
                with stepping:
                    self._compute(*step)
                    del step  # An idle rank must not keep its embeddings on the device.
        except BaseException as error:
            self._die(error)

    def dismiss(self) -> None:
        """Tells the other ranks that no more steps will come. They may have closed already."""
        if self._ranks.control.size > 1 and not self.cause_of_death:
            with suppress(RuntimeError):
                self._ranks.control.broadcast_value(0, None)

    def _compute(
        self,
        pieces: Sequence[SequenceChunk],
        inputs: StepInputs | None,
        adapters: AdaptedRows | None = None,
    ) -> Tensor:
        decoder = self._decoder
        step = decoder.step_of(pieces)
        if inputs is not None:
            step = with_inputs(step, decoder, inputs)
        logits = decoder.forward_adapted(step, adapters) if adapters else decoder(step)
        if decoder.keeps_hidden:
            decoder.keep_hidden(step)
        return logits

    def _die(self, cause: BaseException) -> None:
        """Gives up for good, since the others may be waiting in a sum that will never be made."""
        self.cause_of_death = f"it fell out of step with the other ranks ({describe_error(cause)})"

    def _send(self, pieces: Sequence[SequenceChunk], inputs: StepInputs | None) -> None:
        packed = _pack(pieces, self._decoder.layout.block_tokens)
        if inputs is None:
            self._ranks.control.broadcast_value(0, _StepMessage(packed, None, 0))
            return
        layers = 0 if inputs.deepstack is None else inputs.deepstack.shape[1]
        outline = inputs._replace(embeddings=None, deepstack=None)
        self._ranks.control.broadcast_value(0, _StepMessage(packed, outline, layers))
        for tensor in (inputs.embeddings, inputs.deepstack):
            if tensor is not None:
                self._ranks.tensor.broadcast(tensor, 0)

    def _receive(self) -> tuple[list[SequenceChunk], StepInputs | None] | None:
        message: _StepMessage | None = self._ranks.control.broadcast_value(0, None)
        if message is None:
            return None
        inputs = message.inputs
        if inputs is not None and len(inputs.embedded_rows):
            inputs = inputs._replace(embeddings=self._receive_rows(len(inputs.embedded_rows)))
        if inputs is not None and len(inputs.deepstack_rows):
            deepstack = self._receive_rows(len(inputs.deepstack_rows), message.deepstack_layers)
            inputs = inputs._replace(deepstack=deepstack)
        return _unpack(message.pieces), inputs

    def _receive_rows(self, *shape: int) -> Tensor:
        decoder = self._decoder
        width = decoder.model.config.hidden_size
        rows = torch.empty(*shape, width, dtype=decoder.dtype, device=decoder.device)
        return self._ranks.tensor.broadcast(rows, 0)


def _pack(pieces: Sequence[SequenceChunk], block_tokens: int) -> NDArray[np.int32]:
    """Returns the pieces as one array, each as four numbers, its tokens and its blocks so far."""
    numbers: list[int] = []
    for tokens, position, blocks, is_last in pieces:
        used = math.ceil((position + len(tokens)) / block_tokens)
        numbers += (len(tokens), used, position, is_last, *tokens, *blocks[:used])
    return np.array(numbers, np.int32)


def _unpack(packed: NDArray[np.int32]) -> list[SequenceChunk]:
    numbers = packed.tolist()
    pieces = []
    end = 0
    while end < len(numbers):
        token_count, block_count, position, is_last = numbers[end : end + 4]
        tokens_start = end + 4
        blocks_start = tokens_start + token_count
        end = blocks_start + block_count
        tokens, blocks = numbers[tokens_start:blocks_start], numbers[blocks_start:end]
        pieces.append(SequenceChunk(tokens, position, blocks, bool(is_last)))
    return pieces
