"""Turns a stack of LoRAs into edits of one model, and keeps recent adapters in memory."""

from collections.abc import Hashable, Mapping, Sequence
from threading import Lock

import torch
from torch import nn

from omni_core.config.lora import Lora, locate, locate_config
from omni_core.plugin import InputError
from omni_core.weights.lora.edit import Edit, Term
from omni_core.weights.lora.files import read
from omni_core.weights.lora.layout import Layout
from omni_core.weights.lora.matching import Placed, place

MAX_BYTES = 2**30
MAX_ADAPTERS = 32


def stamp(loras: Sequence[Lora]) -> Hashable:
    """Equal for stacks that give the same edits, as far as `stat` can tell."""
    return tuple((_identity(lora), lora.scale) for lora in loras)


def _identity(lora: Lora) -> Hashable:
    try:
        stats = [file.stat() for file in (locate(lora), locate_config(lora)) if file]
    except OSError as error:
        raise InputError(f"Cannot open the LoRA {lora.path!r} ({error}).") from error
    # A copy can keep the size and the modification time, but not the time of the change.
    files = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    return lora.component, *files


class Library:
    """Reads the components' names and shapes only, so they may be on the meta device."""

    def __init__(
        self,
        components: Mapping[str, nn.Module],
        converter: type | None = None,
        *,
        allow_pickle: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._components = {k: v for k, v in components.items() if isinstance(v, nn.Module)}
        self._converter, self._allow_pickle, self._max_bytes = converter, allow_pickle, max_bytes
        self._layouts: dict[str, Layout] = {}
        self._recent: dict[Hashable, tuple[Placed, int]] = {}  # The oldest comes first.
        self._lock = Lock()

    def edits(self, loras: Sequence[Lora]) -> dict[str, dict[str, Edit]]:
        """Component -> parameter -> edit. An adapter at scale 0 is checked, and edits nothing."""
        if not loras:
            return {}
        terms: dict[str, dict[str, list[Term]]] = {}
        # The caller may be building a model under `torch.device("meta")`.
        with self._lock, torch.device("cpu"):
            layouts = {name: Layout.of(model) for name, model in self._components.items()}
            if layouts != self._layouts:
                self._layouts, self._recent = layouts, {}
            for lora in loras:
                for home, name, term in self._load(lora):
                    if gain := term.gain * lora.scale:
                        stack = terms.setdefault(home, {}).setdefault(name, [])
                        stack.append(term._replace(gain=gain))
        return {
            home: {name: Edit.stack(stack) for name, stack in stacks.items()}
            for home, stacks in terms.items()
        }

    def _load(self, lora: Lora) -> Placed:
        key = _identity(lora)
        placed, size = self._recent.pop(key) if key in self._recent else self._read(lora)
        if size <= self._max_bytes:
            self._recent[key] = placed, size
        while len(self._recent) > MAX_ADAPTERS or (
            sum(size for _, size in self._recent.values()) > self._max_bytes
        ):
            del self._recent[next(iter(self._recent))]
        return placed

    def _read(self, lora: Lora) -> tuple[Placed, int]:
        file = locate(lora)
        try:
            changes = read(file, locate_config(lora), self._allow_pickle)
            placed = place(
                changes, lora.component, self._components, self._layouts, self._converter
            )
        except (InputError, OSError) as error:
            raise InputError(f"Cannot use the LoRA {file}. {error}") from error
        tensors = [part for change in changes for part in change.term[1:] if part is not None]
        return placed, sum(tensor.nbytes for tensor in tensors)
