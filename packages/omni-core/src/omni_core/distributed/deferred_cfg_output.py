"""A stand-in for a tensor that another rank may still be computing."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_KIND: Any = (Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]


class DeferredCfgOutput(Tensor):
    """The operations named in `postponed` give another stand-in. Any other use fetches it."""

    fetch: Callable[[], Tensor]
    postponed: Collection[str]
    like: Tensor | None
    """Has the dtype and device that it is expected to have."""

    @classmethod
    def of(
        cls, fetch: Callable[[], Tensor], postponed: Collection[str], like: Tensor | None = None
    ) -> "DeferredCfgOutput":
        later = torch.empty(0).as_subclass(cls)
        later.fetch, later.postponed, later.like = cache(fetch), postponed, like
        return later

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = next((arg for arg in args if isinstance(arg, cls)), None)
        if own is not None and own.like is not None and func in _KIND:
            own.fetch = partial(_as_expected, own.fetch, func, answer := func(own.like))
            return answer
        if own is None or kwargs or func.__name__ not in own.postponed:
            return func(*fetched(args), **fetched(kwargs or {}))
        # The caller may write to the other operands meanwhile.
        args = tree_map_only(Tensor, lambda x: x if isinstance(x, cls) else x.clone(), args)
        return cls.of(lambda: func(*fetched(args)), own.postponed)


def fetched(values: Any) -> Any:
    return tree_map_only(DeferredCfgOutput, lambda x: x.fetch(), values)


def _as_expected(fetch: Callable[[], Tensor], read: Any, expected: object) -> Tensor:
    if (found := read(tensor := fetch())) != expected:
        raise RuntimeError(f"The denoiser's result is {found}, where its input is {expected}.")
    return tensor
