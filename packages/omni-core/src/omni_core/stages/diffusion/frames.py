"""Has a pipeline decode its video a few frames at a time, into a temporary file.

A pipeline decodes and then post-processes. Its decode is put off, and if the result reaches
post-processing untouched, the two run frame by frame. Any other use decodes the whole video.
"""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

import torch
from PIL import Image
from torch import Tensor

from omni_core.internals.torch_pytree import tree_map_only
from omni_core.stages.diffusion.overrides import overriding
from omni_core.vae.tiled import tiling_of
from omni_core.weights.memory.pages import scratch_error, scratch_folder


class FramesOnDisk(Sequence[Image.Image]):
    """Frames holds a video's pictures on disk, and reads each when it is asked for."""

    def __init__(self, images: Iterable[Image.Image] = ()) -> None:
        self._count = 0
        self._lock = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        except OSError as error:
            raise scratch_error(error) from error
        weakref.finalize(self, _discard, self._file)
        self.extend(images)

    def extend(self, images: Iterable[Image.Image]) -> None:
        """Adds frames at the end. They must all be added before any is read."""
        try:
            for image in images:
                self._format = image.mode, image.size
                self._frame_bytes = self._file.write(image.tobytes())
                self._count += 1
            self._file.flush()
        except OSError as error:
            raise scratch_error(error) from error

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        position = range(self._count)[index]
        if isinstance(position, range):
            return [self[frame] for frame in position]
        with self._lock:
            self._file.seek(position * self._frame_bytes)
            return Image.frombytes(*self._format, self._file.read(self._frame_bytes))

    def __reduce__(self) -> Any:
        return list, (list(self),)


def _discard(file: IO[bytes]) -> None:
    # On a full disk, closing fails again on the buffered bytes whose failure was already reported.
    with suppress(OSError):
        file.close()


class _Final(str):
    """Marks the caller's `output_type`, since a pipeline may also ask for "np" for its own use."""


FINAL = _Final("np")
"""The `output_type` that a caller gives, to have `FramesOnDisk` in place of an array."""


class _Undecoded(Tensor):
    """Stands for a decoded video, and decodes all of it as soon as any operation reads it."""

    latents: Tensor
    decode_whole: Any
    """Returns the decoded video, and caches it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda x: x.decode_whole(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _DeferredDecode:
    """Takes the place of a VAE's `decode`, for all the requests that are under way on it."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.users = 0
        self._stock = stock

    def __call__(self, z: Tensor, return_dict: bool = True) -> Any:
        if return_dict or torch.is_autocast_enabled(z.device.type):
            return self._stock(z, return_dict=return_dict)
        video = torch.empty(0).as_subclass(_Undecoded)
        video.latents = latents = z.clone()
        video.decode_whole = cache(lambda: self._stock(latents, return_dict=False)[0])
        return (video,)


@contextmanager
def frame_by_frame(
    pipeline: Any, convert: Callable[[Any], Image.Image], pause: Callable[[], None]
) -> Iterator[None]:
    """Has the pipeline decode its video frame by frame inside the `with` block, if it can.

    `convert` makes a picture of one frame, and `pause` may raise to stop the work.
    """
    vae: Any = getattr(pipeline, "vae", None)
    processor = getattr(pipeline, "video_processor", None)
    tiled = tiling_of(vae)
    if not (tiled and tiled.streams() and processor):
        yield
        return
    stock_finish = processor.postprocess_video

    def pictures(latents: Tensor) -> Iterator[Image.Image]:
        for chunk in tiled.frames(latents):
            pause()
            yield from map(convert, stock_finish(chunk, "np")[0])

    def finish(video: Any, *args: Any, **kwargs: Any) -> Any:
        options = [*args, *kwargs.values()]
        is_final = isinstance(video, _Undecoded) and len(options) == 1 and options[0] is FINAL
        if not is_final or video.decode_whole.cache_info().currsize:  # Or it is decoded already.
            return stock_finish(video, *args, **kwargs)
        return [FramesOnDisk(pictures(sample)) for sample in video.latents.split(1)]

    decode = vars(vae).get("decode")
    if not isinstance(decode, _DeferredDecode):
        decode = vars(vae)["decode"] = _DeferredDecode(tiled.vae.decode)
    decode.users += 1
    try:
        with overriding(processor, "postprocess_video", finish):
            yield
    finally:
        decode.users -= 1
        if not decode.users:
            del vars(vae)["decode"]
