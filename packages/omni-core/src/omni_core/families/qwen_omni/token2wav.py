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

# These are transformers' defaults, as is the schedule of times.
_STEPS = 10
_GUIDANCE_SCALE = 0.5
_BLOCKS_AHEAD = 2
# How many values on either side BigVGAN's layers read.
_ACTIVATION_REACH = 6  # Each activation is filtered, up and down.
_OUTER_CONVOLUTION_REACH = 3  # The first and the last convolution have kernels of 7.


def frames_per_block(config: Any) -> int:
    """Returns the fewest frames that fill whole blocks of the flow model's attention."""
    return int(math.lcm(config.block_size, config.repeats) // config.repeats)


class Token2Wav:
    """Token2Wav is Qwen2.5-Omni's vocoder. `Code2Wav` describes the attributes that they share."""

    part = "token2wav"
    dtype = "float32"
    sizes = (48, 96, 24)
    codes = 1

    def __init__(self, model: Any, capture: Wrap) -> None:
        self.model = model
        flow = model.code2wav_dit_model
        self.velocity = capture(flow)
        self.block = frames_per_block(flow.config)
        self.ahead = _BLOCKS_AHEAD * self.block
        self.receptive_field: int = len(flow.config.look_backward_layers) * self.block

    def stream(
        self, timbre: Mapping[str, Tensor], seed: int, context: int, pause: Callable[[], None]
    ) -> Stream:
        """Starts one sound, whose chunks each see up to `context` earlier frames."""
        return Token2WavStream(self, timbre, seed, min(context, self.receptive_field), pause)


class Token2WavStream:
    """Decodes one sound. A frame is one of the Talker's codes, and several spectrogram rows."""

    def __init__(
        self,
        codec: Token2Wav,
        timbre: Mapping[str, Tensor],
        seed: int,
        context: int,
        pause: Callable[[], None],
    ) -> None:
        flow = codec.model.code2wav_dit_model
        self._velocity = codec.velocity
        self._bigvgan = codec.model.code2wav_bigvgan_model
        self._pause = pause
        self._speaker = timbre["cond"].to(flow.device)
        self._reference = timbre["ref_mel"].to(flow.device)
        self._rows_per_frame: int = flow.repeats
        self._context_rows = context * self._rows_per_frame
        self._generator = torch.Generator("cpu").manual_seed(seed)
        self._noise = torch.empty(1, 0, flow.mel_dim, device=flow.device)
        self._mel = torch.empty(1, 0, flow.mel_dim, device=flow.device)
        self._context_states: deque[Tensor] = deque()
        """The context's rows, as they were at each evaluation of the flow for the last chunk."""
        self._sent_rows = 0

    def __call__(self, frames: Tensor, stop: int) -> Tensor:
        self._mel = torch.cat([self._mel, self._next_mel(frames[:, 0], stop)], 1)
        config = self._bigvgan.config
        reach = _bigvgan_reach(config)
        end = self._mel.shape[1]
        if stop != len(frames):  # The last rows' sound depends on rows that have yet to come.
            end -= reach
        if end <= self._sent_rows:
            return torch.empty(0)
        first = max(self._sent_rows - reach, 0)
        sound: Tensor = self._bigvgan(self._mel[:, first:].transpose(1, 2))
        samples_per_row = math.prod(config.upsample_rates)
        sound = sound[(self._sent_rows - first) * samples_per_row : (end - first) * samples_per_row]
        self._sent_rows = end
        return sound

    def _next_mel(self, codes: Tensor, stop: int) -> Tensor:
        """Returns the spectrogram's next rows, up to the frame `stop`.

        The flow sees three runs of rows: the context from `first`, the new rows from `done`, and
        the look-ahead from `final`, which is computed again with the next chunk.
        """
        from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import RungeKutta4ODESolver

        rows = len(codes) * self._rows_per_frame
        done = self._mel.shape[1]
        first = max(done - self._context_rows, 0)
        final = stop * self._rows_per_frame
        next_context = slice(max(final - self._context_rows, 0) - first, final - first)
        self._extend_noise(rows)
        codes = codes[None, first // self._rows_per_frame :]
        speaker = self._speaker[:, None].repeat(1, rows - first, 1)

        def velocity(time: Tensor, state: Tensor) -> Tensor:
            self._pause()
            if done:
                state = torch.cat([self._context_states.popleft(), state], 1)
            self._context_states.append(state[:, next_context])
            time = state.new_full((), float(time))
            guided, plain = self._velocity(state, self._reference, speaker, codes, time).chunk(2)
            return (guided + (guided - plain) * _GUIDANCE_SCALE)[:, done - first :]

        # The solver compares its times, so on the device they would make it wait at every step.
        times = torch.linspace(0, 1, _STEPS)
        times -= torch.cos(torch.pi / 2 * times) - 1 + times
        solver: Any = RungeKutta4ODESolver
        mel: Tensor = solver(velocity, self._noise[:, done:]).integrate(times)[-1]
        return mel[:, : final - done]

    def _extend_noise(self, rows: int) -> None:
        _, drawn_rows, width = self._noise.shape
        noise = torch.randn((1, rows - drawn_rows, width), generator=self._generator)
        self._noise = torch.cat([self._noise, noise.to(self._noise)], 1)


def _bigvgan_reach(config: Any) -> int:
    """Returns how many spectrogram rows on either side can change one of BigVGAN's samples."""
    blocks = zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True)
    block_reach = max(_residual_block_reach(kernel, dilations) for kernel, dilations in blocks)
    reach: float = _OUTER_CONVOLUTION_REACH
    upsampling = 1
    for stride, kernel in zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True):
        upsampling *= stride
        reach += (kernel / 2 + block_reach) / upsampling
    return math.ceil(reach + (_OUTER_CONVOLUTION_REACH + _ACTIVATION_REACH) / upsampling)


def _residual_block_reach(kernel: int, dilations: list[int]) -> int:
    """For each dilation, a block has a dilated and a plain convolution, and two activations."""
    return sum((kernel - 1) // 2 * (dilation + 1) + 2 * _ACTIVATION_REACH for dilation in dilations)
