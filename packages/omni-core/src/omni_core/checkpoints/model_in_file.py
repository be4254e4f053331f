"""Describes and loads a pipeline's model whose weights are in a single file."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.file_parts import FilePart, Tensors
from omni_core.checkpoints.quantized.fill import fill
from omni_core.checkpoints.quantized_component import QuantizedComponent
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.weights.memory.pages import is_mapped
from omni_core.weights.offload.weight import weight_of

_PLAIN_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, kw_only=True)
class ModelInFile(QuantizedComponent):
    """A ModelInFile has a pipeline's configuration, and weights that stay mapped from a file.

    Whatever is quantized there stays so.
    """

    part: FilePart
    problem: str
    """The message for a file that does not fit, with a `{}` for the cause."""
    may_lack_projection: bool = False

    @classmethod
    def in_place_of(
        cls, name: str, own: StoredModel, part: FilePart, problem: str
    ) -> "ModelInFile":
        """Returns a pipeline's model `name`, with a file's weights in place of its own."""
        return cls(
            own.model_class,
            own.folder,
            [part.file.path] if part.file.is_downloaded else [],
            config=own.config,
            part=part,
            problem=problem,
            # Stable Diffusion 3 projects with its first encoder too, whose files have no matrix.
            may_lack_projection=name == "text_encoder",
        )

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The dtype of most of its values. None if they are quantized."""
        counts: Counter[torch.dtype | None] = Counter()
        for stored in self.part.tensors.values():
            counts[stored.dtype] += prod(stored.shape)
        most_common = max(counts, key=counts.__getitem__, default=None)
        return most_common if most_common in _PLAIN_FLOATS else None

    def skeleton(self, dtype: torch.dtype) -> nn.Module:
        """Returns the model on the meta device, after refusing a file that does not fit it."""
        model = self._empty(dtype)
        # ComfyUI may describe its formats in tensors, which the header alone does not give.
        is_described = any(name.endswith(".comfy_quant") for name in self.part.tensors)
        if self.part.file.is_downloaded or not is_described:
            fill(model, self._tensors_for(model, on_meta=True), on_meta=True)
        return model

    def load(self, dtype: torch.dtype, defer_casts: bool = False) -> Any:
        """Returns the model on the host. With `defer_casts`, weights are cast only when placed."""
        model = self._empty(dtype)
        tensors = self._tensors_for(model, on_meta=False)
        deferred = {}
        for name, parameter in model.named_parameters() if defer_casts else ():
            stored_dtype = tensors[name].dtype if name in tensors else None
            if stored_dtype in _PLAIN_FLOATS and stored_dtype != parameter.dtype:
                deferred[name] = parameter.dtype
                parameter.data = parameter.data.to(stored_dtype)  # So that it is only mapped.
        fill(model, tensors)
        for name, target_dtype in deferred.items():
            _defer_cast(model.get_parameter(name), target_dtype)
        return model.eval().requires_grad_(False)

    def _empty(self, dtype: torch.dtype) -> nn.Module:
        model = StoredModel.skeleton(self, dtype)
        if model is None:
            cause = f"{self.folder}/config.json does not describe a {self.model_class.__name__}"
            if self.config:
                cause = f"its tensors do not describe a {self.model_class.__name__}"
            raise InputError(self.problem.replace("{}", cause))
        return model

    def _tensors_for(self, model: nn.Module, on_meta: bool) -> Tensors:
        return self.part.tensors_for(model, self.problem, on_meta, self.may_lack_projection)


def _defer_cast(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    source = parameter.data
    if not is_mapped(source):  # A converter has copied it already.
        parameter.data = source.to(dtype)
        return
    # `rest` keeps the parameter's dtype, so the parameter gets its new one first.
    parameter.data = torch.empty(0, dtype=dtype)
    weight = weight_of(parameter)
    weight.rest(source)
    weight.from_file = True
