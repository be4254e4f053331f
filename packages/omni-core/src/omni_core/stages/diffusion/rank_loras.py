"""Refuses to run ranks on different copies of a LoRA, which would mix them without an error."""

import hashlib
from collections.abc import Hashable, Sequence
from functools import lru_cache

from omni_core.api import InputError
from omni_core.config.lora import Lora, locate, locate_config
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.lora.library import MAX_ADAPTERS, stack_identity


def refuse_other_loras(group: RankGroup, loras: Sequence[Lora]) -> None:
    """Refuses a LoRA whose files differ between ranks, each of which opens its node's copy.

    Every rank must call this, with the same LoRAs.
    """
    if group.size == 1:
        return
    for lora in loras:
        try:
            digest = _digest(lora, stack_identity([lora]))
        except (InputError, OSError):
            digest = None  # Raising here would leave the other ranks waiting.
        digests = group.all_gather_values(digest)
        for rank, other in enumerate(digests):
            if other != digests[0]:
                raise InputError(
                    f"Ranks 0 and {rank} do not have the same LoRA at {lora.path!r}. Put the same "
                    "files on every node."
                )


@lru_cache(maxsize=MAX_ADAPTERS)
def _digest(lora: Lora, file_stamp: Hashable) -> str:
    """Hashes a LoRA's files. `file_stamp` only keys the cache, so a changed file is read again."""
    digests = []
    for path in (locate(lora), locate_config(lora)):
        if path is None:
            continue
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)
