"""A checkpoint's models with no weights, and a way to load them that converts nothing."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from omni_core.checkpoints.weights import Weights
from omni_core.weights.offload.weight import weight_of

_PAGES = 64
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


def is_transformers_class(kind: Any) -> bool:
    return bool(kind.from_pretrained.__qualname__.startswith("PreTrainedModel."))


@dataclass(frozen=True)
class Stored:
    """One component, as it lies in a checkpoint."""

    kind: Any
    home: Path
    files: list[Path]
    """Its safetensors files. There are none if it is pickled, or is not downloaded."""
    weights: Weights | None = None
    config: dict[str, Any] | None = None
    """In place of its folder's, which is in another library's terms."""

    @property
    def is_transformers(self) -> bool:
        return is_transformers_class(self.kind)

    def fingerprint(self) -> int:
        """Of a few pages from all over its files, which is enough to tell two revisions apart."""
        checksum = 0
        for path in self.files:
            with path.open("rb") as file:
                for page in range(_PAGES):
                    file.seek(path.stat().st_size * page // _PAGES)
                    checksum = zlib.crc32(file.read(4096), checksum)
        return checksum

    @cached_property
    def header(self) -> dict[str, tuple[Path, str, int]]:
        """Each tensor's file, dtype and number of values."""
        found = {}
        for path in self.files:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    part = file.get_slice(name)
                    found[name] = path, part.get_dtype(), torch.Size(part.get_shape()).numel()
        return found

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """That of most values."""
        counts: Counter[str] = Counter()
        for _, dtype, count in self.header.values():
            counts[dtype] += count
        return _FLOATS.get(max(counts, key=counts.__getitem__, default=""))

    def size(self, dtype: torch.dtype) -> int:
        """Bytes, once loaded."""
        if self.dtype is None:
            return sum(file.stat().st_size for file in self.files or self.home.glob("*.bin"))
        return sum(count for _, _, count in self.header.values()) * dtype.itemsize

    def skeleton(self, dtype: torch.dtype) -> nn.Module | None:
        """Its parameters are on the meta device. None if its configuration does not tell enough."""
        from accelerate import init_empty_weights

        try:
            with torch.random.fork_rng(devices=[]), init_empty_weights(False), _default(dtype):
                if self.is_transformers:
                    config = self.kind.config_class.from_pretrained(self.home)
                    model = self.kind._from_config(config, dtype=dtype)
                else:
                    model = self.kind.from_config(self.config or self.kind.load_config(self.home))
            if self.is_transformers:
                model.tie_weights()
        except Exception:  # Loading it will say what is wrong.
            return None
        if getattr(model.config, "quantization_config", None):
            return None
        is_wide = self._stays_float32(model, dtype)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.float32 if is_wide(name) else dtype)
        return model.eval()  # type: ignore[no-any-return]

    def _stays_float32(self, model: Any, dtype: torch.dtype) -> Callable[[str], object]:
        if self.is_transformers:
            patterns = [key.replace("*", ".*") for key in model._get_dtype_plan(dtype)]
            return lambda name: any(re.search(pattern, name) for pattern in patterns)
        kept = model._keep_in_fp32_modules or []
        return lambda name: set(name.split(".")) & set([kept] if isinstance(kept, str) else kept)

    def can_defer_casts(self, skeleton: nn.Module) -> bool:
        """Tensors of another dtype than the rest must be found again by name."""
        odd = {
            n
            for n, (_, kind, _) in self.header.items()
            if _FLOATS.get(kind, self.dtype) != self.dtype
        }
        return self.dtype is not None and odd <= skeleton.state_dict().keys()

    def defer_casts(self, model: Any, skeleton: Any) -> None:
        """Turns a model that was loaded in the file's own dtype, and so is only mapped, into one of
        the skeleton's. Each weight is cast when it is placed."""
        wanted = skeleton.state_dict()
        files: dict[Path, Any] = {path: safe_open(path, "pt") for path in self.files}
        for name, tensor in model.state_dict(keep_vars=True).items():
            source = tensor.data
            if (
                name in self.header
                and _FLOATS.get(self.header[name][1], tensor.dtype) != tensor.dtype
            ):
                source = files[self.header[name][0]].get_tensor(name)
            if not isinstance(tensor, nn.Parameter):
                tensor.data = source.to(wanted[name].dtype)
            elif not weight_of(tensor).from_file:
                tensor.data = torch.empty(0, dtype=wanted[name].dtype)
                weight_of(tensor).rest(source)
                weight_of(tensor).from_file = source.dtype != tensor.dtype
        for name, buffer in skeleton.named_buffers(remove_duplicate=False):
            if name not in wanted:  # Computed, in whichever dtype the model was made.
                owner, _, own = name.rpartition(".")
                setattr(model.get_submodule(owner), own, buffer)
        if self.is_transformers:
            for ours, theirs in zip(model.modules(), skeleton.modules(), strict=True):
                if hasattr(getattr(theirs, "config", None), "dtype"):
                    ours.config.dtype = theirs.config.dtype


@contextmanager
def _default(dtype: torch.dtype) -> Iterator[None]:
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(earlier)
