"""Times the denoising steps of stable-diffusion.cpp's own program, on a seeded checkpoint."""

import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file
from torch import nn

from omni_core.bench.real_size.session import SeededModel
from omni_core.plugin import OmniError

_PROGRAM = "sd-cli"
# On a CPU its flash attention is slower, and its direct convolution is no faster.
_FLAGS_FOR_SPEED = ("--type", "q8_0")
_STEPS = 1000  # More than any run times. The program is ended long before it decodes.
_STEP_DONE = re.compile(rb"/%d - [0-9.]+(s/it|it/s)" % _STEPS)


@contextmanager
def denoising(model: SeededModel, threads: int) -> Iterator[Callable[[], float]]:
    """Starts a 512x512 picture, and yields a function that times its next step.

    The program is suspended between steps, so that other contenders can take their turns.
    """
    if model.small:
        raise OmniError("it takes only the real architecture")
    if shutil.which(_PROGRAM) is None:
        raise OmniError(f"needs {_PROGRAM} on the PATH, built for this processor")
    with tempfile.TemporaryDirectory() as folder:
        _save_checkpoint(model.call(threads).model, Path(folder))
        command = [_PROGRAM, "--model", folder, "--prompt", "a cat", "--threads", str(threads)]
        command += ["--width", "512", "--height", "512", "--steps", str(_STEPS), *_FLAGS_FOR_SPEED]
        # Without guidance, a step of this sampler is one call of the UNet.
        command += ["--cfg-scale", "1", "--sampling-method", "euler"]
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0
        ) as process:
            try:
                _time_step(process)  # This one includes loading, and warms it up.
                yield lambda: _time_step(process)
            finally:
                process.kill()


def _time_step(process: subprocess.Popen[bytes]) -> float:
    assert process.stdout is not None
    started = time.perf_counter()
    process.send_signal(signal.SIGCONT)
    printed = b""
    while not _STEP_DONE.search(printed):
        more = process.stdout.read(4096)
        if not more:
            raise OmniError(f"{_PROGRAM} failed: {printed[-300:].decode(errors='replace')}")
        printed += more
    process.send_signal(signal.SIGSTOP)
    return time.perf_counter() - started


def _save_checkpoint(unet: nn.Module, folder: Path) -> None:
    """Saves the UNet, and the parts that the program insists on, in float16 as its users have."""
    import diffusers
    import transformers

    clip = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )
    text_model = transformers.CLIPTextModel(clip).state_dict()
    files = {
        "unet/diffusion_pytorch_model.safetensors": unet.state_dict(),
        "vae/diffusion_pytorch_model.safetensors": vae.state_dict(),
        # Published checkpoints have this prefix, which transformers no longer writes.
        "text_encoder/model.safetensors": {
            f"text_model.{name.removeprefix('text_model.')}": tensor
            for name, tensor in text_model.items()
        },
    }
    for file, tensors in files.items():
        (folder / file).parent.mkdir()
        save_file({name: tensor.half() for name, tensor in tensors.items()}, folder / file)
