"""Turns a stack of LoRAs into edits of one model, and keeps recent LoRAs in memory."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import nn

from omni_core.config.keys import warn_once
from omni_core.config.lora import Lora, locate, locate_config
from omni_core.plugin import InputError
from omni_core.weights.lora.dora import PendingEdit, StackEdits, StackStep
from omni_core.weights.lora.edit import LoraEdit
from omni_core.weights.lora.files import read
from omni_core.weights.lora.layout import ParameterLayout
from omni_core.weights.lora.matching import MatchedTerm, match_terms
from omni_core.weights.parts import Part, parts_of

MAX_BYTES = 2**30
MAX_ADAPTERS = 32


def stack_identity(loras: Sequence[Lora]) -> Hashable:
    """Returns a value that is equal for stacks with the same edits, as far as `stat` can tell."""
    return tuple((_identity(lora), lora.scale) for lora in loras)


def _identity(lora: Lora) -> Hashable:
    try:
        stats = [file.stat() for file in (locate(lora), locate_config(lora)) if file]
    except OSError as error:
        raise InputError(f"Cannot open the LoRA {lora.path!r} ({error}).") from error
    # A copy can keep the size and the modification time, but not the time of the change.
    files = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    return lora.component, *files


def _step_of(matched: MatchedTerm, position: int, scale: float) -> StackStep:
    """Returns what a term does at a scale, as the tool that wrote its file would apply that."""
    _, _, layer, term, magnitude = matched
    if magnitude is not None and magnitude.blends:
        return StackStep(position, layer, term, magnitude, blend=scale)
    return StackStep(position, layer, term._replace(gain=term.gain * scale), magnitude)


def _part_of(step: StackStep, part: Part) -> StackStep:
    """Returns what a step does to one rank's part of a parameter, under tensor parallelism."""
    kept = torch.cat([torch.arange(kept.start, kept.stop) for kept in part.ranges])
    term, magnitude = step.term.take(kept, part.dim), step.magnitude
    if part.is_zero:
        term = term._replace(gain=0.0)
    if magnitude is not None and magnitude.dim == part.dim:
        magnitude = magnitude._replace(norms=magnitude.norms[kept])
    return step._replace(term=term, magnitude=magnitude)


class _MatchedLora(NamedTuple):
    terms: list[MatchedTerm]
    nbytes: int
    left_out: list[str]


class LoraLibrary:
    """A Library reads LoRAs for one model, whose components may be on the meta device.

    It keeps the most recently used: at most `MAX_ADAPTERS` of them, and at most `max_bytes`.
    """

    def __init__(
        self,
        components: Mapping[str, nn.Module],
        pipeline_class: type | None = None,
        *,
        allow_pickle: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._components = {
            name: component
            for name, component in components.items()
            if isinstance(component, nn.Module)
        }
        self._pipeline_class = pipeline_class
        self._allow_pickle = allow_pickle
        self._layouts: dict[str, ParameterLayout] = {}
        self._recent: LRUCache[Hashable, _MatchedLora] = LRUCache(
            max_bytes, getsizeof=lambda lora: lora.nbytes
        )
        self._lock = Lock()

    def edits(self, loras: Sequence[Lora], report: Callable[[str], None] = warn_once) -> StackEdits:
        """Returns a stack's edits, by component and then by parameter. A DoRA's are pending.

        A LoRA at scale 0 is checked, and edits nothing. `report` is told of any layers that are
        left out, in words that name no folder.
        """
        if not loras:
            return {}
        steps: dict[tuple[str, str], list[StackStep]] = {}
        # The caller may be building a model under `torch.device("meta")`.
        with self._lock, torch.device("cpu"):
            self._read_layouts()
            for position, lora in enumerate(loras):
                loaded = self._load(lora)
                title = Path(lora.name or lora.path).name
                for layers in loaded.left_out:
                    report(f"The LoRA {title} is applied without {layers}.")
                for matched in loaded.terms:
                    step = _step_of(matched, position, lora.scale)
                    if lora.scale == 0 or (step.term.gain == 0 and step.magnitude is None):
                        continue
                    if part := parts_of(self._components[matched.component]).get(matched.parameter):
                        step = _part_of(step, part)
                    steps.setdefault((matched.component, matched.parameter), []).append(step)
        edits: dict[str, dict[str, LoraEdit | PendingEdit]] = {}
        for (component, parameter), stack in steps.items():
            if any(step.magnitude is not None for step in stack):
                edit: LoraEdit | PendingEdit = PendingEdit(stack)
            else:
                edit = LoraEdit.stack([step.term for step in stack])
            edits.setdefault(component, {})[parameter] = edit
        return edits

    def _read_layouts(self) -> None:
        """Forgets the LoRAs that were matched to the model, if its user has since changed it."""
        layouts = {name: ParameterLayout.of(model) for name, model in self._components.items()}
        if layouts != self._layouts:
            self._layouts = layouts
            self._recent.clear()

    def _load(self, lora: Lora) -> _MatchedLora:
        key = _identity(lora)
        if key in self._recent:
            return self._recent[key]
        matched = self._read(lora)
        if matched.nbytes <= self._recent.maxsize:
            self._recent[key] = matched
            if len(self._recent) > MAX_ADAPTERS:  # The cache itself limits only the bytes.
                self._recent.popitem()
        return matched

    def _read(self, lora: Lora) -> _MatchedLora:
        file = locate(lora)
        try:
            changes = read(file, locate_config(lora), self._allow_pickle)
            terms, left_out = match_terms(
                changes, lora.component, self._components, self._layouts, self._pipeline_class
            )
        except (InputError, OSError) as error:
            message = f"Cannot use the LoRA {file}. {error}"
            if lora.name is not None:  # A server's client knows it by its name, and not its folder.
                message = message.replace(f"{file.parent}{os.sep}", "")
            raise InputError(message) from error
        return _MatchedLora(terms, sum(change.term.nbytes for change in changes), left_out)
