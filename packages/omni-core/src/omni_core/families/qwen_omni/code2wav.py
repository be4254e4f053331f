"""Streams Qwen3-Omni's Code2Wav, giving the samples of transformers' `chunked_decode`.

Its transformer keeps a cache, so only its convolutions need to see earlier frames again.
"""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

Wrap = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
"""Wraps a function of tensors, for instance so that its calls are captured as graphs."""
Stream = Callable[[Tensor, int], Tensor]
"""Takes all the frames so far, [frames, codes], and the index of a frame to stop at. It returns the
next samples, up to about that frame. Stopping at the number of frames completes the sound."""

# transformers starts afresh after each span of frames, from a little before the span's end.
_SPAN_FRAMES = 300
_OVERLAP_FRAMES = 25


class Code2Wav:
    """Code2Wav is Qwen3-Omni's vocoder, which turns codec frames into sound as they come."""

    part = "code2wav"
    """The name of its part of the checkpoint."""
    dtype = None
    """The dtype that it needs, or None if it takes the stage's."""
    sizes = (4, 25, 25)
    """The default numbers of frames in the first chunk, in later ones, and in the left context."""
    block = 1
    """A chunk's length is a multiple of this many frames."""
    ahead = 0
    """How many frames of look-ahead must have arrived before a chunk is decoded."""

    def __init__(self, model: Any, capture: Wrap) -> None:
        self.model = model
        self.codes = model.config.num_quantizers
        """How many codes each frame has."""
        layers = nn.Sequential(*chain.from_iterable(model.upsample), *model.decoder)
        self.convolve = capture(layers)
        self.receptive_field = math.ceil(_receptive_field(layers))

    def stream(
        self, timbre: Mapping[str, Tensor], seed: int, context: int, pause: Callable[[], None]
    ) -> Stream:
        """Starts one sound, whose chunks each see up to `context` earlier frames."""
        context = min(context, self.receptive_field)
        span = Code2WavSpan(self, 0, context)

        def decode(frames: Tensor, stop: int) -> Tensor:
            nonlocal span
            sounds = [span.decode(frames[:stop])]
            while span.frames.stop < stop:
                pause()
                span = Code2WavSpan(self, span.frames.stop, context)
                sounds.append(span.decode(frames[:stop]))
            return torch.cat(sounds)

        return decode


class Code2WavSpan:
    """Decodes, a chunk at a time, the frames that transformers would decode in one call."""

    def __init__(self, codec: Code2Wav, start: int, context: int) -> None:
        from transformers import DynamicCache

        model = codec.model
        self._codec = codec
        self._context = context
        self.frames = slice(max(start - _OVERLAP_FRAMES, 0), start + _SPAN_FRAMES)
        self._samples_per_frame = int(model.total_upsample)
        # The span before this one has already sent the overlap's sound.
        self._sent_samples = (start - self.frames.start) * self._samples_per_frame
        self._cache = DynamicCache(config=model.config)
        self._states = model.code_embedding.weight.new_empty(1, model.config.hidden_size, 0)

    def decode(self, frames: Tensor) -> Tensor:
        """Takes all the frames so far, and returns the span's samples that are not yet sent."""
        model = self._codec.model
        new_frames = frames[self.frames][self._states.shape[2] :]
        if not len(new_frames):
            return frames.new_empty(0, dtype=self._states.dtype)
        embeddings = model.code_embedding(new_frames.T[None] + model.code_offset).mean(1)
        # The cache is passed by position, since its parameter has had two names.
        states = model.pre_transformer(None, None, None, self._cache, embeddings, use_cache=True)[0]
        self._states = torch.cat([self._states, states.transpose(1, 2)], 2)
        # A frame's last samples depend on the next frame, and so come with the next chunk.
        first_frame = max(self._sent_samples // self._samples_per_frame - self._context, 0)
        sound: Tensor = self._codec.convolve(self._states[..., first_frame:].contiguous())
        already_sent = self._sent_samples - first_frame * self._samples_per_frame
        sound = sound[0, 0, already_sent:].clamp(-1, 1)
        self._sent_samples += len(sound)
        return sound


def _receptive_field(layers: nn.Module) -> float:
    """Returns how many earlier frames can change a sample. More context would be wasted work."""
    frames = 0.0
    upsampling = 1
    for layer in layers.modules():
        if isinstance(layer, nn.ConvTranspose1d):
            upsampling *= layer.stride[0]
        elif isinstance(layer, nn.Conv1d):
            frames += (layer.kernel_size[0] - 1) * layer.dilation[0] / upsampling
    return frames
