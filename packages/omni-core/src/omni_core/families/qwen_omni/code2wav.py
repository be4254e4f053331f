"""Streams Qwen3-Omni's Code2Wav, giving the samples of transformers' `chunked_decode`.

Its transformer keeps a cache, so only its convolutions need to see earlier frames again.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Wrap = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
Stream = Callable[[Tensor, int], Tensor]
"""Given all the frames so far, [frames, codes], it returns the next samples, up to about that
frame. If the last call's is the number of frames, the sound is complete."""

_SPAN, _OVERLAP = 300, 25  # transformers starts afresh after each span, from that much before it.


class Code2Wav:
    part, dtype, sizes = "code2wav", None, (4, 25, 25)
    block, ahead = 1, 0
    """Chunks are multiples of `block` frames, and each waits for `ahead` more."""

    def __init__(self, model: Any, captured: Wrap) -> None:
        self.model, self.codes = model, model.config.num_quantizers
        layers = nn.Sequential(*(x for pair in model.upsample for x in pair), *model.decoder)
        self.convolve, self.reach = captured(layers), math.ceil(_reach(layers))

    def stream(
        self, timbre: Mapping[str, Tensor], seed: int, context: int, pause: Callable[[], None]
    ) -> Stream:
        context = min(context, self.reach)
        span = _Span(self, 0, context)

        def more(frames: Tensor, stop: int) -> Tensor:
            nonlocal span
            sounds = [span.more(frames[:stop])]
            while span.frames.stop < stop:
                pause()
                span = _Span(self, span.frames.stop, context)
                sounds.append(span.more(frames[:stop]))
            return torch.cat(sounds)

        return more


class _Span:
    def __init__(self, codec: Code2Wav, start: int, context: int) -> None:
        from transformers import DynamicCache

        self._codec, self._context, model = codec, context, codec.model
        self.frames = slice(max(start - _OVERLAP, 0), start + _SPAN)
        self._rate = int(model.total_upsample)
        self._sent = (start - self.frames.start) * self._rate
        self._cache = DynamicCache(config=model.config)
        self._states = model.code_embedding.weight.new_empty(1, model.config.hidden_size, 0)

    def more(self, frames: Tensor) -> Tensor:
        model, new = self._codec.model, frames[self.frames][self._states.shape[2] :]
        if not len(new):
            return frames.new_empty(0, dtype=self._states.dtype)
        x = model.code_embedding(new.T[None] + model.code_offset).mean(1)
        # By position, as the cache has had two names.
        x = model.pre_transformer(None, None, None, self._cache, x, use_cache=True)[0]
        self._states = torch.cat([self._states, x.transpose(1, 2)], 2)
        # A frame's last samples depend on the next frame, and so come with the next chunk.
        first = max(self._sent // self._rate - self._context, 0)
        sound: Tensor = self._codec.convolve(self._states[..., first:].contiguous())
        sound = sound[0, 0, self._sent - first * self._rate :].clamp(-1, 1)
        self._sent += len(sound)
        return sound


def _reach(layers: nn.Module) -> float:
    """How many earlier frames can change a sample. More context than that would be idle work."""
    reach, rate = 0.0, 1
    for layer in layers.modules():
        if isinstance(layer, nn.ConvTranspose1d):
            rate *= layer.stride[0]
        elif isinstance(layer, nn.Conv1d):
            reach += (layer.kernel_size[0] - 1) * layer.dilation[0] / rate
    return reach
