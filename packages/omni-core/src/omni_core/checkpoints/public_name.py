"""Names a model for a file that may be shared, without telling where the model is kept."""

import os
import re
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

from omni_core.checkpoints import cache

_WEIGHTS_SUFFIX = re.compile(r"\.(safetensors|sft|gguf|ckpt|pth?|bin)$", re.IGNORECASE)
_IN_CACHE = re.compile(r"models--([^/]+)/(?:snapshots|blobs)/[^/]+(.*)")
_HUB_SOURCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)([/:@].*)?")


def public_name(source: str | os.PathLike[str]) -> str:
    """Returns a Hugging Face id, or else the name of a file or folder, without a weights suffix.

    A file or folder inside a repository follows the repository's id.
    """
    text = os.fspath(source)
    if "://" in text:  # Its host, its user and its query may all be private.
        return _last_part(unquote(urlsplit(text).path))
    # A relative path has the form of an id too, but only an id has a folder in the cache.
    on_hub = _HUB_SOURCE.fullmatch(text)
    if on_hub and cache.snapshot_folder(on_hub[1], cache.MAIN).parent.is_dir():
        return _within(on_hub[1], (on_hub[2] or "")[1:])
    # Links are not followed, since those of the cache lead to files that are named by a hash.
    path = PurePath(os.path.abspath(os.path.expanduser(text))).as_posix()  # noqa: PTH100, PTH111
    if in_cache := _IN_CACHE.search(path):
        return _within(in_cache[1].replace("--", "/"), in_cache[2])
    return _last_part(path)


def _within(repository: str, path: str) -> str:
    return f"{repository}/{_last_part(path)}".removesuffix("/")


def _last_part(path: str) -> str:
    return _WEIGHTS_SUFFIX.sub("", PurePath(path).name)
