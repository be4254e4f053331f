"""Reads FastH3, the adapter that makes MiniMax-H3 a four-step model, and fuses it at load."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from omni_core.config.lora import Lora, locate
from omni_core.config.offload import Offload
from omni_core.families.minimax_h3 import vsa
from omni_core.families.minimax_h3.student import BASE_SHIFTS, Student
from omni_core.plugin.errors import InputError
from omni_core.weights.lora.edit import LoraEdit
from omni_core.weights.lora.formats import LoraFormat
from omni_core.weights.lora.terms import LoraTerm

STRATEGIES = ("none", "module")
"""The offload strategies with which an adapter may run."""

_POSITIONS = (0.999, 0.749, 0.5, 0.25)
_SPARSITY = vsa.Sparsity(0.9)  # The file does not state it. This is its makers' setting.
_DOWN = "lora_A.weight"
_UP = "lora_B.weight"
_METADATA_COUNT_OF_SUFFIX = {
    _DOWN: "low_rank_tensors",
    _UP: "low_rank_tensors",
    "diff": "diff_tensors",
    "diff_b": "diff_tensors",
    "set_weight": "set_weight_tensors",
}
_KEY = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _METADATA_COUNT_OF_SUFFIX))})")
_BLOCK = re.compile(r"(transformer_blocks|token_refiner\.refiner_blocks)\.\d+")
_FUSED_MARK = "_omni_fasth3"


def is_fasth3(metadata: Mapping[str, str]) -> bool:
    """Returns whether a safetensors file's metadata is that of a FastH3 adapter."""
    student = metadata.get("finetuned_model", "").lower()
    return (
        metadata.get("format") == "fastvideo-lora-v2"
        and student.startswith("fastvideo/")
        and "fasth3" in student
        and metadata.get("base_model", "minimaxai/minimax-h3").lower() == "minimaxai/minimax-h3"
    )


def find(loras: Sequence[Lora]) -> "FastH3 | None":
    """Returns the FastH3 adapter among a stage's LoRAs, or None if they are all ordinary."""
    files = [file for file in map(locate, loras) if is_fasth3(_metadata(file))]
    if not files:
        return None
    if len(loras) > 1:
        raise InputError("FastH3 is fused once, and alone. Give no other adapter beside it.")
    if loras[0].scale != 1 or loras[0].component not in (None, "transformer"):
        raise InputError("FastH3 is fused into `transformer` at scale 1. Give only its path.")
    return FastH3(files[0])


def _metadata(file: Path) -> Mapping[str, str]:
    try:
        with safe_open(file, "pt") as opened:
            return opened.metadata() or {}
    except (SafetensorError, OSError):  # The reader of ordinary LoRAs says what is wrong.
        return {}


class FastH3:
    """A FastH3 is one adapter file. Opening it reads its header, and checks what needs no model."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._gate_keys: dict[str, str] = {}
        """The keys of the VSA variant's gates, by the parameter that each becomes."""
        self._keys: dict[str, dict[str, str]] = {}
        """The file's keys, by the parameter that they edit and then by their suffix."""
        with safe_open(file, "pt") as opened:
            keys = opened.keys()
            metadata = opened.metadata()
            self._shapes = {key: tuple(opened.get_slice(key).get_shape()) for key in keys}
        counts: Counter[str] = Counter()
        for key in keys:
            suffix = self._add_key(key)
            counts[_METADATA_COUNT_OF_SUFFIX[suffix]] += 1
        for parameter_keys in self._keys.values():
            if (_DOWN in parameter_keys) != (_UP in parameter_keys):
                raise self._damaged(f"has the unpaired tensor {max(parameter_keys.values())}")
        for name in dict.fromkeys(_METADATA_COUNT_OF_SUFFIX.values()):
            claimed = metadata.get(name, "nothing")
            if claimed != str(counts[name]):
                raise self._damaged(f"states {claimed:.20} for `{name}`, and has {counts[name]}")

    @property
    def student(self) -> Student:
        """How the model is run once this is fused into it."""
        sparsity = _SPARSITY if self._gate_keys else None
        return Student(positions=_POSITIONS, shifts=BASE_SHIFTS, sparsity=sparsity)

    def check_use(self, offload: Offload, takes_references: bool) -> None:
        """Refuses the tasks and offloads that it does not support.

        "auto" is allowed, since the plan keeps within `STRATEGIES`.
        """
        title = "VSA FastH3" if self._gate_keys else "Dense FastH3"
        if takes_references:
            raise InputError(f"{title} is refused with Ref2VA. Use --task-type fl2va.")
        if offload.strategy not in ("auto", *STRATEGIES):
            raise InputError(
                f"{title} is refused with {offload.strategy} offload. Choose from: auto, "
                f"{', '.join(STRATEGIES)}."
            )

    def check_fit(self, model: nn.Module) -> None:
        """Refuses a transformer that it was not made for. That may be on the meta device."""
        if _FUSED_MARK in vars(model):
            raise InputError("FastH3 is already fused into this model. Load the model again.")
        parameters = dict(model.named_parameters())
        for name, keys in self._keys.items():
            if name not in parameters:
                raise self._damaged(f"has the unknown tensor {min(keys.values())}")
            self._check_shapes(keys, tuple(parameters[name].shape))
        unedited = _blocks_in(parameters) - _blocks_in(self._keys)
        if unedited:
            raise self._damaged(f"has no edit for the block {min(unedited)}")
        if self._gate_keys:
            self._check_gates(vsa.gate_shapes(model))

    def gates(self) -> dict[str, Tensor]:
        """Reads the gates that the VSA variant adds to the model, by their parameters' names."""
        with safe_open(self.file, "pt") as opened:
            return {
                name: self._finite(key, opened.get_tensor(key))
                for name, key in self._gate_keys.items()
            }

    def fuse(self, model: nn.Module) -> None:
        """Adds it to a transformer's weights for good. If this fails, the model must be dropped."""
        self.check_fit(model)
        vars(model)[_FUSED_MARK] = True
        with safe_open(self.file, "pt") as opened:
            for name, keys in self._keys.items():
                tensors = {
                    suffix: self._finite(key, opened.get_tensor(key))
                    for suffix, key in keys.items()
                }
                terms = []
                if _UP in tensors:
                    terms.append(LoraTerm(1.0, tensors.pop(_UP), tensors.pop(_DOWN)))
                terms += [LoraTerm(1.0, diff.reshape(len(diff), -1)) for diff in tensors.values()]
                parameter = model.get_parameter(name)
                # It is copied, since the loader maps the checkpoint's file.
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
                LoraEdit.stack(terms).apply(parameter.data)

    def _add_key(self, key: str) -> str:
        """Records what one of the file's tensors is for, and returns its key's suffix."""
        match = _KEY.fullmatch(key)
        if match is None:
            raise self._damaged(f"has the unknown tensor {key}")
        layer, suffix = match.groups()
        if suffix != "set_weight":
            parameter = f"{layer}.bias" if suffix == "diff_b" else f"{layer}.weight"
            self._keys.setdefault(parameter, {})[suffix] = key
        elif layer.endswith(vsa.GATE):
            self._gate_keys[f"{layer}.weight"] = key
        else:
            raise self._damaged(f"has the unknown tensor {key}")
        return suffix

    def _check_gates(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, key in self._gate_keys.items():
            if name not in shapes:
                raise self._damaged(f"has the unknown tensor {key}")
            self._check_shapes({"set_weight": key}, shapes[name])
        if missing := shapes.keys() - self._gate_keys.keys():
            raise self._damaged(f"lacks the gate {min(missing)}")

    def _check_shapes(self, keys: Mapping[str, str], shape: tuple[int, ...]) -> None:
        """Refuses one parameter's tensors unless they multiply or add up to its shape."""
        rank = self._shapes[keys[_DOWN]][:1] if _DOWN in keys else ()
        factor_shapes = {_DOWN: (*rank, *shape[1:]), _UP: (shape[0], *rank)}
        for suffix, key in keys.items():
            if suffix in factor_shapes:
                fits = len(shape) == 2 and self._shapes[key] == factor_shapes[suffix]
            else:
                fits = self._shapes[key] == shape
            if not fits:
                raise self._damaged(
                    f"has the wrong shape, {list(self._shapes[key])}, for {key} of {list(shape)}"
                )

    def _finite(self, key: str, tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise self._damaged(f"has values that are not finite floats in {key}")
        return tensor

    def _damaged(self, problem: str) -> InputError:
        return InputError(
            f"The FastH3 adapter {self.file} {problem}. Check that it is whole, and made for this "
            "checkpoint."
        )


def _blocks_in(parameter_names: Iterable[str]) -> set[str]:
    matches = map(_BLOCK.match, parameter_names)
    return {match[0] for match in matches if match}


def _refusal_as_a_lora(metadata: Mapping[str, str]) -> str | None:
    if not is_fasth3(metadata):
        return None
    return (
        "It is a FastH3 adapter, which has a schedule of its own and is fused as MiniMax-H3 loads. "
        "Give it to `omni` or `Omni` with that model, as --lora-path (lora=)."
    )


LORA_CONVERTERS = {"fasth3": LoraFormat(refusal=_refusal_as_a_lora)}
