"""Builds a checkpoint's models without weights, and loads them without casting any."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from omni_core.checkpoints.headers import TensorHeader, read_headers
from omni_core.checkpoints.weights import WeightFiles
from omni_core.internals import loading
from omni_core.weights.offload.weight import weight_of

_FINGERPRINT_PAGES = 64
_PAGE_BYTES = 4096
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


def is_transformers_class(model_class: Any) -> bool:
    """Returns whether a model class is loaded by transformers, rather than by diffusers."""
    return bool(model_class.from_pretrained.__qualname__.startswith("PreTrainedModel."))


@dataclass(frozen=True)
class StoredModel:
    """Describes one model of a pipeline, as it lies in the checkpoint."""

    model_class: Any
    """Its class."""
    folder: Path
    """Its folder."""
    files: list[Path]
    """Its safetensors files. There are none if it is pickled, or is not downloaded."""
    weights: WeightFiles | None = None
    config: dict[str, Any] | None = None
    """A configuration to use in place of its folder's, if that is in another library's terms."""

    @property
    def is_transformers(self) -> bool:
        """Whether transformers loads it, rather than diffusers."""
        return is_transformers_class(self.model_class)

    def fingerprint(self) -> int:
        """Returns a checksum of pages from all over its files, which tells revisions apart."""
        checksum = 0
        for path in self.files:
            with path.open("rb") as file:
                for page in range(_FINGERPRINT_PAGES):
                    file.seek(path.stat().st_size * page // _FINGERPRINT_PAGES)
                    checksum = zlib.crc32(file.read(_PAGE_BYTES), checksum)
        return checksum

    @cached_property
    def header(self) -> dict[str, TensorHeader]:
        """Each tensor's file, dtype and number of values."""
        return read_headers(self.files)

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The dtype of most of its values. None if that is unknown, or is no plain float."""
        counts: Counter[str] = Counter()
        for tensor in self.header.values():
            counts[tensor.dtype] += tensor.numel
        return _FLOATS.get(counts.most_common(1)[0][0]) if counts else None

    def size(self, dtype: torch.dtype) -> int:
        """Returns its bytes, once it is loaded in this dtype."""
        if self.dtype is None:
            return sum(file.stat().st_size for file in self.files or self.folder.glob("*.bin"))
        return sum(tensor.numel for tensor in self.header.values()) * dtype.itemsize

    def skeleton(self, dtype: torch.dtype) -> nn.Module | None:
        """Returns the model on the meta device, or None if its configuration says too little."""
        try:
            model = self._build_empty(dtype)
        except Exception:  # Loading it will say what is wrong.
            return None
        if getattr(model.config, "quantization_config", None):
            return None
        if self.is_transformers:
            stays_float32 = loading.transformers_float32_rule(model, dtype)
        else:
            stays_float32 = loading.diffusers_float32_rule(model)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.float32 if stays_float32(name) else dtype)
        skeleton: nn.Module = model.eval()
        return skeleton

    def can_defer_casts(self, skeleton: nn.Module) -> bool:
        """Returns whether `defer_casts` can find, by name, each tensor of an unusual dtype."""
        if self.dtype is None:
            return False
        unusual = {name for name in self.header if self._is_stored_unlike(name, self.dtype)}
        return unusual <= skeleton.state_dict().keys()

    def defer_casts(self, model: Any, skeleton: Any) -> None:
        """Gives a model the skeleton's dtypes, but casts each weight only when it is placed.

        The model must have been loaded in the file's own dtype, so that it is only mapped.
        """
        targets = skeleton.state_dict()
        opened: dict[Path, Any] = {path: safe_open(path, "pt") for path in self.files}
        for name, tensor in model.state_dict(keep_vars=True).items():
            source = tensor.data
            if self._is_stored_unlike(name, tensor.dtype):  # The loader has cast it already.
                source = opened[self.header[name].file].get_tensor(name)
            if not isinstance(tensor, nn.Parameter):
                tensor.data = source.to(targets[name].dtype)
                continue
            weight = weight_of(tensor)
            if not weight.from_file:  # A tied weight comes up more than once.
                # `rest` keeps the parameter's dtype, so the parameter gets its new one first.
                tensor.data = torch.empty(0, dtype=targets[name].dtype)
                weight.rest(source)
                weight.from_file = source.dtype != tensor.dtype
        for name, buffer in skeleton.named_buffers(remove_duplicate=False):
            if name not in targets:  # It is computed, in whichever dtype the model was made.
                module_name, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(module_name), attribute, buffer)
        if self.is_transformers:
            for module, target in zip(model.modules(), skeleton.modules(), strict=True):
                if hasattr(getattr(target, "config", None), "dtype"):
                    module.config.dtype = target.config.dtype

    def _build_empty(self, dtype: torch.dtype) -> Any:
        from accelerate import init_empty_weights

        with (
            torch.random.fork_rng(devices=[]),
            init_empty_weights(include_buffers=False),
            _default_dtype(dtype),
        ):
            config = self._library_config()
            if not self.is_transformers:
                return self.model_class.from_config(config)
            model = loading.transformers_model_from_config(self.model_class, config, dtype)
        model.tie_weights()
        return model

    def _library_config(self) -> Any:
        if self.is_transformers:
            return self.model_class.config_class.from_pretrained(self.folder)
        return self.config or self.model_class.load_config(self.folder)

    def _is_stored_unlike(self, name: str, dtype: torch.dtype) -> bool:
        """Returns whether the files hold this tensor as floats of another dtype."""
        return name in self.header and _FLOATS.get(self.header[name].dtype, dtype) != dtype


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(earlier)
