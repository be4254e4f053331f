"""Reads the LoRAs that a text stage's requests name, for the engine that the stage runs."""

import hashlib
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from cachetools import LRUCache
from torch import nn

from omni_core.api import InputError
from omni_core.api.graph_group import between_captures
from omni_core.checkpoints.pretrained import read_config
from omni_core.checkpoints.text import TextModel, causal_skeleton
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.lora import Lora, parse_loras
from omni_core.integrations.decoding.adapters import Adapter, LayerEdit
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.mesh.rank_group import RankGroup
from omni_core.stages.text.engine import Engine
from omni_core.stages.text.loading import NO_LORA_ON_RANKS
from omni_core.stages.text.vllm_adapter import VllmAdapter
from omni_core.stages.text.vllm_loras import export_for_vllm
from omni_core.weights.lora import dora
from omni_core.weights.lora.edit import LoraEdit
from omni_core.weights.lora.library import MAX_ADAPTERS, MAX_BYTES, LoraLibrary, stack_identity

_REMEDY = "Merge it into the model with PEFT's merge_and_unload(), and run the result."
# An expert sees only some of a step's tokens, and a router gives more than its product.
_EXPERT = re.compile(r"(^|\.)experts\.\d")
_ROUTER = "Router"


class TextLoras:
    """TextLoras turns a request's `lora` into what its engine applies, and keeps recent ones."""

    def __init__(
        self,
        config: StageConfig,
        model: TextModel,
        engine: Engine,
        whole: nn.Module | None = None,
        adaptable: Sequence[nn.Module] | None = None,
    ) -> None:
        """It reads nothing until a LoRA is asked for.

        Args:
            whole: The model in which files name their layers, if the engine runs only part of it.
            adaptable: The parts of that model in which the engine applies LoRAs.
        """
        self._config = config
        self._folder = model.folder
        self._engine = engine
        self._is_for_vllm = config.values.get("engine") == "vllm"
        self._whole = whole or engine.components.get("model")
        self._adaptable = adaptable
        self._recent: LRUCache[bytes, Adapter | VllmAdapter] = LRUCache(MAX_BYTES, _room_for)
        self._alive: WeakValueDictionary[bytes, Adapter | VllmAdapter] = WeakValueDictionary()
        """It has those that only requests still hold too, so that no request makes a copy."""
        self._recent_lock = threading.Lock()
        self._reading = threading.Lock()

    def adapter_for(self, requested: object) -> Adapter | VllmAdapter | None:
        """Returns the adapter for a request's `lora`. If that is None, the stage's own applies."""
        loras = self._config.settings.lora if requested is None else parse_loras(requested)
        if not loras:
            return None
        digest = hashlib.sha256(repr(stack_identity(loras)).encode()).digest()
        adapter = self._alive.get(digest)
        if adapter is None:
            with self._reading:
                adapter = self._alive.get(digest) or self._read(loras, digest)
                if adapter is None:
                    return None
                self._alive[digest] = adapter
        with self._recent_lock:
            self._recent[digest] = adapter
        return adapter

    @cached_property
    def _model(self) -> nn.Module:
        """The model whose layers LoRAs name. For vLLM, which has the weights, it is a skeleton."""
        model, settings = self._whole, self._config.settings
        if self._is_for_vllm:
            config = read_config(str(self._folder), self._folder, settings.trust_remote_code)
            model = causal_skeleton(config, settings)
        elif self._config.parallel.tensor > 1:
            raise InputError(NO_LORA_ON_RANKS)
        if model is None or isinstance(model, Backbone):
            raise InputError(f"This model takes no `lora`. {_REMEDY}")
        return model

    @cached_property
    def _library(self) -> LoraLibrary:
        # It need keep no file, since whole stacks are kept here.
        components = {type(self._model).__name__: self._model}
        return LoraLibrary(components, allow_pickle=self._config.settings.allow_pickle, max_bytes=1)

    def _read(self, loras: Sequence[Lora], digest: bytes) -> Adapter | VllmAdapter | None:
        """Returns None if every LoRA's scale is 0."""
        component = type(self._model).__name__
        edits = self._library.edits(loras)
        if not edits:
            return None
        title = " with ".join(Path(lora.name or lora.path).name for lora in loras)
        for parameter in edits[component]:
            if obstacle := self._obstacle(parameter):
                raise InputError(f"The LoRA {title} changes {parameter}, {obstacle}. {_REMEDY}")
        if self._is_for_vllm:
            largest_rank = self._engine.effective().get("max_lora_rank")
            return export_for_vllm(title, digest, edits[component], self._model, largest_rank)
        with between_captures(), torch.no_grad():
            measured = dora.measured(edits, {component: self._model}, RankGroup())
            return Adapter(digest, self._by_layer(title, measured[component]))

    def _obstacle(self, parameter: str) -> str | None:
        """Returns why no engine can adapt a parameter for one request alone, if that is so."""
        path = parameter.rpartition(".")[0]
        layer = self._model.get_submodule(path)
        if not isinstance(layer, nn.Linear) and not _is_transposed(layer):
            return f"which is in a {type(layer).__name__}, and text stages adapt only linear layers"
        if _EXPERT.search(path) or _ROUTER in type(layer).__name__:
            return "and text stages adapt no experts or routers"
        if self._adaptable and not any(layer in part.modules() for part in self._adaptable):
            return "which is outside the language model"
        return None

    def _by_layer(self, title: str, edits: Mapping[str, LoraEdit]) -> dict[nn.Module, LayerEdit]:
        by_layer = {}
        for parameter, edit in edits.items():
            path, _, name = parameter.rpartition(".")
            layer: Any = self._model.get_submodule(path)
            if _is_transposed(layer) and name == "weight":
                edit = _transposed(edit)
            if edit.column_gains is not None or f"{path}.weight" not in edits:
                raise InputError(
                    f"The LoRA {title} changes only the bias of {path}, or has DoRA magnitudes "
                    f"for its inputs. {_REMEDY}"
                )
            if name == "weight":
                device = layer.weight.device
                bias = edits.get(f"{path}.bias")
                added = None if bias is None or bias.dense is None else bias.dense.flatten()
                by_layer[layer] = LayerEdit(
                    edit.to(device), None if added is None else added.to(device)
                )
        return by_layer


def _room_for(adapter: Adapter | VllmAdapter) -> int:
    """An adapter that is over the whole limit is kept alone, or every request would read it."""
    return min(max(adapter.nbytes, MAX_BYTES // MAX_ADAPTERS), MAX_BYTES)


def _is_transposed(layer: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer that keeps its weight as [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D"


def _transposed(edit: LoraEdit) -> LoraEdit:
    up, down, dense = (None if x is None else x.T for x in (edit.down, edit.up, edit.dense))
    return replace(
        edit,
        up=up,
        down=down,
        dense=dense,
        row_gains=edit.column_gains,
        column_gains=edit.row_gains,
    )
