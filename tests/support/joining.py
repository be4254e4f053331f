"""Sends requests to a diffusion stage at an exact moment of another request."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from support.runtime import eventually


def denoiser_of(omni):
    pipeline = omni._stage.pipeline
    return getattr(pipeline, "unet", None) or pipeline.transformer


def pixels(omni, request):
    (result,) = omni.generate(**request)
    return np.asarray(result.video.frames if result.video else result.images, int)


def arriving(omni, first, *later, during_call=2, run=pixels):
    """Sends the later requests, in order, during one of the first's calls of the denoiser.

    Returns each one's future, and the rows of each call that the denoiser had.
    """
    rows, futures = [], []

    def record(_, args, kwargs):
        rows.append(len(args[0] if args else kwargs["hidden_states"]))
        if len(rows) == during_call:
            for count, request in enumerate(later, 1):
                futures.append(threads.submit(run, omni, request))
                eventually(lambda count=count: len(omni._stage._batcher._waiting) == count)

    with (
        denoiser_of(omni).register_forward_pre_hook(record, with_kwargs=True),
        ThreadPoolExecutor(len(later) + 1) as threads,
    ):
        leader = threads.submit(run, omni, first)
        leader.exception()
    return [leader, *futures], rows


def assert_as_if_alone(omni, requests, futures):
    for request, future in zip(requests, futures, strict=True):
        assert abs(future.result() - pixels(omni, request)).max() <= 1
