"""Defines a stand-in for a tensor that another rank may still be computing."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from omni_core.internals.torch_pytree import tree_map_only

_DTYPE_AND_DEVICE: Any = (Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]


class DeferredCfgOutput(Tensor):
    """Stands in for the denoiser's output for the first branch of guidance.

    The torch functions named in `deferred` give another stand-in. Any other use fetches the tensor.
    """

    fetch: Callable[[], Tensor]
    deferred: Collection[str]
    like: Tensor | None
    """A tensor with the dtype and device that it is expected to have."""

    @classmethod
    def of(
        cls, fetch: Callable[[], Tensor], deferred: Collection[str], like: Tensor | None = None
    ) -> "DeferredCfgOutput":
        """Returns a stand-in for what `fetch` returns. That is called at most once."""
        stand_in = torch.empty(0).as_subclass(cls)
        stand_in.fetch = cache(fetch)
        stand_in.deferred = deferred
        stand_in.like = like
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_in = next((arg for arg in args if isinstance(arg, cls)), None)
        if stand_in is not None and stand_in.like is not None and func in _DTYPE_AND_DEVICE:
            # Answer without waiting, and check the answer once the tensor has arrived.
            answer = func(stand_in.like)
            stand_in.fetch = partial(_fetch_and_verify, stand_in.fetch, func, answer)
            return answer
        if stand_in is None or kwargs or func.__name__ not in stand_in.deferred:
            return func(*fetch_deferred(args), **fetch_deferred(kwargs or {}))
        # The caller may write to the other operands meanwhile.
        args = tree_map_only(Tensor, lambda x: x if isinstance(x, cls) else x.clone(), args)
        return cls.of(lambda: func(*fetch_deferred(args)), stand_in.deferred)


def fetch_deferred(values: Any) -> Any:
    """Returns nested values with each stand-in replaced by its tensor, which may mean waiting."""
    return tree_map_only(DeferredCfgOutput, lambda x: x.fetch(), values)


def _fetch_and_verify(
    fetch: Callable[[], Tensor], read: Callable[[Tensor], object], expected: object
) -> Tensor:
    tensor = fetch()
    actual = read(tensor)
    if actual != expected:
        raise RuntimeError(f"The denoiser's result is {actual}, where its input is {expected}.")
    return tensor
