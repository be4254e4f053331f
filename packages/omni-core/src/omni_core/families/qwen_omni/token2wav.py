"""Streams Qwen2.5-Omni's Token2Wav: a flow model makes a spectrogram, and BigVGAN its sound.

Each of the flow's 36 evaluations looks one block further ahead, so an exact chunk would wait for
8.6 s more speech. That influence fades fast, and a chunk waits for two blocks instead. Nothing else
is approximate: the noise is one draw, earlier frames are shown as they were at each evaluation,
and sound is made only where the spectrogram around it is final, so it has no seams.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from omni_core.families.qwen_omni.code2wav import Stream, Wrap

_STEPS, _GUIDANCE = 10, 0.5  # transformers' defaults, as is the schedule.
_BLOCKS_AHEAD = 2


def block_of(config: Any) -> int:
    """The fewest frames that fill whole blocks of the flow's attention."""
    return int(math.lcm(config.block_size, config.repeats) // config.repeats)


class Token2Wav:
    part, dtype, sizes = "token2wav", "float32", (48, 96, 24)
    codes = 1

    def __init__(self, model: Any, captured: Wrap) -> None:
        self.model, flow = model, model.code2wav_dit_model
        self.velocity = captured(flow)
        self.block = block_of(flow.config)
        self.ahead = _BLOCKS_AHEAD * self.block
        self.reach: int = len(flow.config.look_backward_layers) * self.block

    def stream(
        self, timbre: Mapping[str, Tensor], seed: int, context: int, pause: Callable[[], None]
    ) -> Stream:
        return _Stream(self, timbre, seed, min(context, self.reach), pause)


class _Stream:
    """A frame is a Talker's code, and has `repeats` rows of the spectrogram."""

    def __init__(
        self,
        codec: Token2Wav,
        timbre: Mapping[str, Tensor],
        seed: int,
        context: int,
        pause: Callable[[], None],
    ) -> None:
        self._velocity, self._context, self._pause = codec.velocity, context, pause
        flow, self._vocoder = codec.model.code2wav_dit_model, codec.model.code2wav_bigvgan_model
        self._speaker, self._reference = (timbre[k].to(flow.device) for k in ("cond", "ref_mel"))
        self._repeats: int = flow.repeats
        self._generator = torch.Generator("cpu").manual_seed(seed)
        self._noise = self._mel = torch.empty(1, 0, flow.mel_dim, device=flow.device)
        self._earlier: deque[Tensor] = deque()
        """The context's rows, at each evaluation."""
        self._sent = 0

    def __call__(self, frames: Tensor, stop: int) -> Tensor:
        self._mel = torch.cat([self._mel, self._flow(frames[:, 0], stop)], 1)
        config, rows = self._vocoder.config, self._mel.shape[1]
        reach, rate = _reach(config), math.prod(config.upsample_rates)
        first, end = max(self._sent - reach, 0), rows if stop == len(frames) else rows - reach
        if end <= self._sent:
            return torch.empty(0)
        sound: Tensor = self._vocoder(self._mel[:, first:].transpose(1, 2))
        sound, self._sent = sound[(self._sent - first) * rate : (end - first) * rate], end
        return sound

    def _flow(self, codes: Tensor, stop: int) -> Tensor:
        """The spectrogram's next rows, up to that frame."""
        from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import RungeKutta4ODESolver

        done, rows = self._mel.shape[1], len(codes) * self._repeats
        shape = 1, rows - self._noise.shape[1], self._noise.shape[2]
        noise = torch.randn(shape, generator=self._generator).to(self._noise)
        self._noise = torch.cat([self._noise, noise], 1)
        context = self._context * self._repeats
        first, final = max(done - context, 0), stop * self._repeats
        codes = codes[None, first // self._repeats :]
        speaker = self._speaker[:, None].repeat(1, rows - first, 1)

        def velocity(time: Tensor, x: Tensor) -> Tensor:
            self._pause()
            x = torch.cat([self._earlier.popleft(), x], 1) if done else x
            self._earlier.append(x[:, max(final - context, 0) - first : final - first])
            guided, plain = self._velocity(x, self._reference, speaker, codes, time).chunk(2)
            return (guided + (guided - plain) * _GUIDANCE)[:, done - first :]

        times = torch.linspace(0, 1, _STEPS, device=codes.device)
        times -= torch.cos(torch.pi / 2 * times) - 1 + times
        solver: Any = RungeKutta4ODESolver
        mel: Tensor = solver(velocity, self._noise[:, done:]).integrate(times)[-1]
        return mel[:, : final - done]


def _reach(config: Any) -> int:
    """How many rows on either side can change one of BigVGAN's samples."""
    filtered = 6  # Each activation is filtered, up and down.
    widest = max(
        sum((kernel - 1) // 2 * (dilation + 1) + 2 * filtered for dilation in dilations)
        for kernel, dilations in zip(
            config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True
        )
    )
    reach, rate = 3.0, 1
    for stride, kernel in zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True):
        rate *= stride
        reach += (kernel / 2 + widest) / rate
    return math.ceil(reach + (3 + filtered) / rate)
