"""Remembers what a vision tower made of recent pictures, for further samples and turns."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import wraps
from hashlib import blake2b
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

FEATURE_CACHE_BYTES = 2**28

_OWNER: ContextVar[tuple[str | None] | None] = ContextVar("owner", default=None)
"""Holds the salt of the request that is being computed. Outside a request, nothing is kept."""


@contextmanager
def sharing_features(cache_salt: str | None) -> Iterator[None]:
    """Shares the features of the pictures in this block with other blocks that have this salt."""
    token = _OWNER.set((cache_salt,))
    try:
        yield
    finally:
        _OWNER.reset(token)


def cache_features(model: Any) -> None:
    """Makes this model's `get_image_features` answer from a cache, if it has that method."""
    for module in (model.base_model, model):
        if hasattr(module, "get_image_features"):
            module.get_image_features = _FeatureCache(module.get_image_features)
            return


class _FeatureCache:
    """Calls a function only for arguments whose values it has not seen lately."""

    def __init__(self, compute: Callable[..., Any]) -> None:
        wraps(compute)(self)  # `generate` chooses the arguments by the signature.
        self._compute = compute
        self._features: LRUCache[object, Any] = LRUCache(FEATURE_CACHE_BYTES, _bytes_of)
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = _OWNER.get()
        if owner is None:
            return self._compute(*args, **kwargs)
        key = owner, _digest((args, kwargs))
        with self._lock:
            features = self._features.get(key)
        if features is None:
            features = self._compute(*args, **kwargs)
            if _bytes_of(features) > FEATURE_CACHE_BYTES:
                return features
            with self._lock:
                self._features[key] = features
        return deepcopy(features)  # Some models change them in place.


def _leaves(value: object) -> Iterator[object]:
    """Yields all that nested containers hold, with their keys and lengths."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if not isinstance(value, list | tuple):
        yield value
        return
    yield len(value)
    for item in value:
        yield from _leaves(item)


def _digest(arguments: object) -> bytes:
    digest = blake2b()
    for leaf in _leaves(arguments):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype} {leaf.shape};".encode())
            digest.update(leaf.flatten().contiguous().cpu().view(torch.uint8).numpy().data)
        else:
            digest.update(f"{leaf!r};".encode())
    return digest.digest()


def _bytes_of(features: object) -> int:
    tensors = (leaf for leaf in _leaves(features) if isinstance(leaf, Tensor))
    storages = {tensor.untyped_storage() for tensor in tensors}
    return max(sum(storage.nbytes() for storage in storages), 1)
